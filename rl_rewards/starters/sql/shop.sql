-- `init` builds databases/shop/shop.sqlite from this text.
CREATE TABLE products (name TEXT PRIMARY KEY, kind TEXT, price INTEGER, stock INTEGER);
INSERT INTO products VALUES
    ('apple', 'fruit', 2, 40),
    ('pear', 'fruit', 3, 0),
    ('mango', 'fruit', 6, 12),
    ('leek', 'vegetable', 4, 25),
    ('onion', 'vegetable', 1, 60),
    ('pumpkin', 'vegetable', 7, 0),
    ('milk', 'dairy', 5, 18),
    ('butter', 'dairy', 9, 7),
    ('cheese', 'dairy', 14, 3);
