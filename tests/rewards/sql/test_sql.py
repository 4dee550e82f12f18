import itertools
import os
import pickle
import random
import signal
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from rl_rewards import RewardError, Sample, Sql, load
from rl_rewards.rewards.sql import runner, worker
from tests.support.databases import QUERIES, make_database, make_shop
from tests.support.pages import audit, command, write_rows

OLDEST = "SELECT MAX(age) FROM customers"
NOTHING = "SELECT name FROM customers WHERE age > 200"
FOR_EVER = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_shop(tmp_path_factory.mktemp("data? #1")).parent.parent


@pytest.fixture(scope="module")
def bird(root):
    with Sql(root) as reward:
        yield reward


@pytest.fixture(scope="module")
def spider(root):
    with Sql(root, match="multiset") as reward:
        yield reward


def sample(reply, reference=OLDEST, db_id="shop", **facts):
    return Sample("Who?", reply, reference, info={"db_id": db_id}, **facts)


def score(reward, *arguments, **facts):
    (result,) = reward.score([sample(*arguments, **facts)])
    assert result.status == "ok", result.reason
    return result


def test_each_comparison_follows_its_benchmark(bird, spider):
    samples = [sample(reply, reference) for reference, replies in QUERIES.items() for reply in replies]
    assert [s.value for s in bird.score(samples)] == [1, 0, 0, 0, 0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert [s.value for s in spider.score(samples)] == [1, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    "reference",
    [
        "SELECT id FROM customers WHERE age <= (SELECT age FROM customers ORDER BY age DESC LIMIT 1)",
        "SELECT id FROM customers WHERE name ! = 'order by' -- order by",
        "SELECT ROW_NUMBER() OVER (ORDER BY id) - 1 FROM customers",
    ],
)
def test_only_an_outer_order_by_demands_an_order(spider, reference):
    assert score(spider, "SELECT id FROM customers ORDER BY id DESC", reference).value == 1


def test_any_order_of_columns_is_found_as_by_trying_all():
    rng, verdicts = random.Random(0), Counter()
    for _ in range(1000):
        expected = [tuple(rng.choices((0, 1), k=4)) for _ in range(4)]
        columns = [rng.sample(c, 4) if rng.random() < 0.3 else c for c in zip(*expected, strict=True)]
        rows = list(zip(*rng.sample(columns, 4), strict=True))
        orders = [list(zip(*order, strict=True)) for order in itertools.permutations(columns)]
        wanted = (any(sorted(order) == sorted(expected) for order in orders), expected in orders)
        assert tuple(not worker._multiset_difference(rows, expected, o) for o in (False, True)) == wanted
        verdicts[wanted] += 1
    assert len(verdicts) == 3


def test_every_variant_of_the_database_must_agree(tmp_path):
    for file, age in (("zoo", 7), ("zoo_2", 9)):
        make_database(tmp_path, "zoo", f"CREATE TABLE customers AS SELECT {age} AS age", file)
    (tmp_path / "zoo/._zoo.sqlite").write_text("left by macOS")
    with Sql(tmp_path, "multiset") as reward:
        assert score(reward, "SELECT age FROM customers", db_id="zoo").value == 1
        assert score(reward, "SELECT 7", db_id="zoo").reason.endswith("(on zoo_2.sqlite)")


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("Q", 1),
        ("Here:\n```Sql\nQ;\n```\nIt gives:\n```\n80\n```", 1),
        ("```sql Q```", 1),
        ("```Q```", 1),
        ("```\r\nQ\r\n```", 1),
        ("Q\n```\nThe prompt opened that fence.", 1),
        ("I use a ```sql block:\n```sqlite\nQ\n```, within ```sql``` tags.", 1),
        ("```sql\nSELECT MAX(age) FROM `customers````", 1),
        ("```sql\nSELECT 1\n```\nNo:\n```sql\nQ\n```", 1),
        ("<think>a</think><sql>x</sql><observation>b</observation><think>c</think><solution>Q</solution>", 1),
        ("<think>a</think><solution>Q", 1),
        ("<think>a</think>\n<answer>```sql\nQ\n```</answer>", 1),
        ("```sql\nQ\n```\nNo:\n```sql\nSELECT 1\n```", 0),
        ("<think>```sql\nQ\n```</think>", 0),
        ("Q; SELECT 1", 0),
        ("", 0),
    ],
)
def test_the_last_query_counts(bird, reply, value):
    assert score(bird, reply.replace("Q", OLDEST)).value == value


def test_a_reply_that_was_cut_off_needs_a_closed_query(bird):
    replies = (OLDEST, f"```sql\n{OLDEST}", f"```sql\n{OLDEST}\n```\nThis")
    assert [score(bird, reply, truncated=True).value for reply in replies] == [0, 0, 1]


ROWS = {
    "BIRD": {"question_id": 1, "question": "Oldest?", "evidence": "", "SQL": OLDEST},
    "Spider": {"query": OLDEST, "query_toks": ["SELECT"], "question": "Oldest?", "sql": {"from": {}}},
    "NeMo Gym": {"responses_create_params": {"input": [{"role": "user", "content": "?"}]}, "gt_sql": OLDEST},
    "SkyRL": {"prompt": "Oldest?", "data": "spider", "reward_spec": {"ground_truth": OLDEST}},
    "SynSQL": {"question": "Oldest?", "sql": OLDEST},
    "with the result too": {"question": "Oldest?", "answer": "80", "SQL": OLDEST},
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_are_read_as_stored_with_databases_beside_the_config(tmp_path, name):
    make_shop(tmp_path / ("databases/spider/database" if name == "SkyRL" else "databases"))
    (tmp_path / "reward.yaml").write_text("{type: sql, databases: databases}")
    rows = [{**ROWS[name], "db_id": "shop", "completion": reply} for reply in (OLDEST, "SELECT 1")]
    ran = command("score", tmp_path / "reward.yaml", write_rows(tmp_path / "rows.jsonl", rows))
    assert ['"score": 1.0' in line for line in ran.stdout.splitlines()] == [True, False], ran.stderr


def test_a_relative_path_survives_a_pickle_and_a_change_of_folder(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    with Sql(".") as reward:
        score(reward, OLDEST)
        monkeypatch.chdir(tmp_path)
        with pickle.loads(pickle.dumps(reward)) as copy:
            assert score(copy, OLDEST).value == 1


def test_a_null_reference_is_skipped_and_a_missing_column_is_an_error(bird, tmp_path):
    assert bird(prompts=["?"], completions=[OLDEST], SQL=[None], db_id=[None]) == [None]
    with pytest.raises(RewardError, match="needs a reference"):
        bird(prompts=["?"], completions=[OLDEST], db_id=["shop"])
    with pytest.raises(RewardError, match="column 'db_id'"):
        bird(prompts=["?"], completions=[OLDEST], SQL=[OLDEST])
    (tmp_path / "reward.yaml").write_text("{type: sql, databases: nowhere}")
    with pytest.raises(RewardError, match=r"no folder .*nowhere"):
        load(tmp_path / "reward.yaml").start()


@pytest.mark.parametrize(
    ("reference", "db_id", "cause"),
    [
        ("SELECT height FROM customers", "shop", "no such column: height"),
        ("SELECT name FROM customers ORDER BY RANDOM() LIMIT 1", "shop", "not authorized to use function"),
        (FOR_EVER + "SELECT x FROM n", "shop", "over 1,000,000 rows"),
        (["a", "b"], "shop", "needs a query"),
        (OLDEST, "mall", "no database"),
        (OLDEST, "../shop", "one folder"),
        (OLDEST, "..", "one folder"),
        (OLDEST, "x" * 5000, "no database"),
    ],
    ids=range(8),
)
def test_a_broken_row_is_an_error_that_names_it_whatever_the_reply(bird, reference, db_id, cause):
    with pytest.raises(RewardError, match=rf"'Who\?'.*{cause}"):
        bird.score([sample("", reference, db_id)])


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM customers",
        "DELETE FROM customers WHERE 0 RETURNING name",
        "DROP TABLE customers",
        "CREATE TEMP TABLE customers (age)",
        "UPDATE sqlite_master SET sql = ''",
        "ATTACH '{folder}/new.sqlite' AS new",
        "VACUUM INTO '{folder}/copy.sqlite'",
        "PRAGMA query_only = OFF",
        "PRAGMA case_sensitive_like = ON",
        "BEGIN",
        "SELECT load_extension('{folder}/none') WHERE 0",
        "SELECT sql FROM sqlite_stmt WHERE 0",
        "SELECT random() WHERE 0",
        "-- only a comment",
        "SELECT 1 WHERE 0 \0",
        "SELECT '\ud800' WHERE 0",
        "SELECT ? WHERE 0",
    ],
    ids=ascii,
)
def test_a_reply_can_only_read(bird, root, query):
    before = (root / "shop/shop.sqlite").read_bytes()
    assert score(bird, query.format(folder=root), NOTHING).value == 0
    assert [path.name for path in root.rglob("*.*")] == ["shop.sqlite"]
    assert (root / "shop/shop.sqlite").read_bytes() == before


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        (FOR_EVER + "SELECT COUNT(*) FROM n", "steps"),
        (FOR_EVER + f"SELECT ({OLDEST}) FROM n", "steps"),
        (FOR_EVER + "SELECT x FROM n", "a row that"),
        ("SELECT COUNT(*) FROM orders a, orders b, orders c, orders d, orders e", "steps"),
        (FOR_EVER + "SELECT x, zeroblob(1000000) || x FROM n ORDER BY -x", "memory"),
        ("SELECT hex(zeroblob(400000000))", "memory"),
        ("WITH RECURSIVE s(x) AS (SELECT 'a' UNION ALL SELECT x || x FROM s) SELECT MAX(x) FROM s", "memory"),
        ("SELECT instr(hex(zeroblob(9000000)), hex(zeroblob(4000000)) || 'x')", "CPU time"),
        ("SELECT " + "(" * 5000 + "1" + ")" * 5000, "fails"),
        ("SELECT " + "1+" * 500_000 + "1", "characters"),
        ("```sql\n" * 100_000, "the "),
        ("<solution>" * 100_000, "no query"),
    ],
    ids=range(12),
)
def test_an_expensive_reply_scores_nothing_and_harms_no_other(bird, monkeypatch, query, reason):
    monkeypatch.setattr(runner, "BASE_STEPS", 1_000_000)
    monkeypatch.setattr(runner, "BASE_MEMORY", 100 << 20)
    monkeypatch.setattr(runner, "MIN_STEPS_PER_SECOND", 2_000_000 if reason == "CPU time" else 50_000)
    expensive, right = bird.score([sample(query), sample(OLDEST)])
    assert (expensive.value, right.value) == (0, 1)
    assert reason in expensive.reason


def test_the_allowance_grows_with_the_work_of_the_reference(bird, monkeypatch):
    monkeypatch.setattr(runner, "BASE_STEPS", 0)
    heavy = "SELECT SUM(a.total > b.total) FROM orders a, orders b"
    assert score(bird, heavy.replace(">", "<"), heavy).value == 1
    assert "steps" in score(bird, heavy).reason


@pytest.mark.parametrize(
    "now",
    [
        "CURRENT_TIMESTAMP",
        "datetime()",
        "datetime('N' || 'ow', 'localtime')",
        "strftime('%Y-%m-%d %H:%M:%S')",
    ],
)
def test_the_clock_stands_still(bird, now):
    assert score(bird, f"SELECT {now}", f"SELECT '{worker.NOW}'").value == 1


def test_dates_are_otherwise_those_of_sqlite(bird):
    query = (
        "SELECT date('2020-01-31', '+1 month'), julianday('2000-01-01'), date(5, 'unixepoch'), time('12:30')"
    )
    with closing(sqlite3.connect(":memory:")) as plain:
        assert score(bird, query, f"VALUES {plain.execute(query).fetchone()}").value == 1


def test_odd_databases_are_read_and_a_changed_one_is_read_again(tmp_path):
    script = """
        PRAGMA journal_mode = WAL;
        CREATE TABLE t AS SELECT CAST(x'41ff' AS TEXT) AS a, '[1, 2]' AS list, '2020-01-01' AS day;
        CREATE INDEX by_year ON t (strftime('%Y', day));
        CREATE VIRTUAL TABLE notes USING fts5(body);
        INSERT INTO notes VALUES ('red fox');
    """
    make_database(tmp_path, "odd", script)
    with Sql(tmp_path) as reward:
        assert score(reward, "SELECT 'A'", "SELECT a FROM t", "odd").value == 1
        assert score(reward, "SELECT value FROM t, json_each(list)", "VALUES (1), (2)", "odd").value == 1
        assert score(reward, "SELECT * FROM notes('fox')", "SELECT 'red fox'", "odd").value == 1
        assert os.listdir(tmp_path / "odd") == ["odd.sqlite"]
        make_database(tmp_path, "odd", "UPDATE t SET a = 'B'; CREATE TABLE more (x)")
        assert score(reward, "SELECT 'B'", "SELECT a FROM t", "odd").value == 1


def test_the_reference_runs_once_even_if_a_group_comes_sample_by_sample(root, monkeypatch):
    asked, ask = Counter(), runner._Worker.ask
    monkeypatch.setattr(
        runner._Worker, "ask", lambda self, request: asked.update([request["query"]]) or ask(self, request)
    )
    with Sql(root) as reward, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: score(reward, f"SELECT {n}"), range(8)))
        reward.score([sample("SELECT 9")] * 8)
        assert (asked[OLDEST], asked["SELECT 9"]) == (1, 1)

        monkeypatch.setattr(runner, "_MAX_CACHED_REFERENCES", 1)
        score(reward, "SELECT 1", NOTHING)
        score(reward, "SELECT 1")
        assert asked[OLDEST] == 2


def test_a_killed_worker_costs_no_reply_its_score_and_closing_ends_the_workers(root):
    others = set(psutil.Process().children())
    with Sql(root) as reward:
        score(reward, "SELECT 1")
        for child in set(psutil.Process().children()) - others:
            child.send_signal(signal.SIGKILL)
        assert score(reward, OLDEST).value == 1
    assert set(psutil.Process().children()) <= others


def shop_rows(references):
    return [{"question": f"Question {n}", "db_id": "shop", "SQL": sql} for n, sql in enumerate(references)]


def test_the_audit_passes_sound_rows_and_names_weak_ones(root, tmp_path):
    sound = audit(tmp_path, Sql(root), shop_rows(QUERIES))
    assert sound["passed"] and not sound["notes"]

    weak = [NOTHING, "SELECT COUNT(*) FROM customers WHERE id = 3", "SELECT 42"]
    result = audit(tmp_path, Sql(root), shop_rows([*QUERIES, *weak]), "--cheat-prompts", 1)
    lines = {name: [place[-1] for place in cheat["places"]] for name, cheat in result["cheats"].items()}
    assert (lines["empty_result"], lines["constant_query"]) == (["6"], ["7", "8"])
    assert "line 6" in result["stdout"]


def test_the_audit_gives_the_line_of_a_broken_reference(root, tmp_path):
    (tmp_path / "reward.yaml").write_text(f"{{type: sql, databases: '{root}'}}")
    rows = write_rows(tmp_path / "rows.jsonl", shop_rows([OLDEST, "SELECT height FROM customers"]))
    with pytest.raises(RewardError, match=r"line 2: .*no such column: height"):
        command("audit", tmp_path / "reward.yaml", rows)


def test_each_reply_with_no_query_gets_its_own_reason(bird):
    row = {"db_id": "shop"}
    replies = [
        Sample("q", "<think>First", OLDEST, info=row, truncated=True),
        Sample("q", "", OLDEST, info=row),
    ]
    reasons = [score.reason for score in bird.score(replies)]
    assert reasons == ["the reply was cut off while thinking", "the reply has no query"]


def test_spaces_around_a_databases_name_do_not_count(bird):
    assert score(bird, OLDEST, db_id=" shop ").value == 1
