"""A small shop's database, and questions about it with right and wrong queries."""

import random
import sqlite3
from contextlib import closing

CITIES = ("Oslo", "Lima", "Pune", "Kyiv")
# Each reference is followed by replies, of which some are right under one comparison or both.
QUERIES = {
    "SELECT name, city FROM customers WHERE age > 40": [
        "select c.name, c.city from customers c where not age <= 40 order by name desc;",
        "SELECT city, name FROM customers WHERE age > 40",
        "SELECT name, city, age FROM customers WHERE age > 40",
        "SELECT name, city FROM customers",
        "SELECT name, town FROM customers",
    ],
    "SELECT city FROM customers": [
        "SELECT DISTINCT city FROM customers",
        "SELECT city FROM customers LIMIT 1",
    ],
    "SELECT id FROM customers ORDER BY age, id": [
        "SELECT id FROM customers",
        "SELECT id FROM customers WHERE 0",
    ],
    "SELECT city, SUM(total) FROM orders JOIN customers ON customer = customers.id GROUP BY city": [
        "WITH t AS (SELECT * FROM customers c, orders WHERE customer = c.id) "
        "SELECT city, TOTAL(total) FROM t GROUP BY 1",
        "SELECT city, COUNT(total) FROM orders JOIN customers ON customer = customers.id GROUP BY city",
    ],
    "SELECT COUNT(*) FROM orders WHERE strftime('%Y', day) = '2021'": [
        "SELECT COUNT(id) FROM orders WHERE day LIKE '2021%' -- by prefix",
        "SELECT CAST(COUNT(*) AS TEXT) FROM orders WHERE day LIKE '2021%'",
    ],
}


def make_database(root, name, script, file=None):
    path = root / name / f"{file or name}.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


def make_shop(root, orders=200, seed=0, file=None):
    rng = random.Random(seed)
    people = [(n, f"Name {n}", rng.choice(CITIES), rng.randint(18, 80)) for n in range(30)]
    sales = [
        (n, rng.randrange(30), rng.randint(1, 500), f"202{rng.randrange(4)}-0{rng.randint(1, 9)}-1{n % 10}")
        for n in range(orders)
    ]
    script = f"""
        CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
        CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, total INTEGER, day TEXT);
        INSERT INTO customers VALUES {", ".join(map(str, people))};
        INSERT INTO orders VALUES {", ".join(map(str, sales))};
    """
    return make_database(root, "shop", script, file)
