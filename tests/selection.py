"""A pytest plugin that leaves out the long tests, or those that an earlier run has passed."""

from pathlib import Path


def long_tests():
    lines = Path(__file__).with_name("long.txt").read_text().splitlines()
    return {line for line in lines if not line.startswith("#")}


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run those in tests/long.txt too")
    parser.addoption("--save-passed", type=Path, metavar="FILE", help="list the tests that pass")
    parser.addoption("--omit-passed", type=Path, metavar="FILE", help="leave out those it lists")


def is_short_run(config):
    """A test that is asked for by its path, name or mark always runs."""
    options = config.option
    return not (options.long or options.file_or_dir or options.keyword or options.markexpr)


def pytest_report_header(config):
    return ["The long tests are left out. --long adds them."] * is_short_run(config)


def pytest_collection_modifyitems(config, items):
    names = long_tests() if is_short_run(config) else set()
    passed = config.option.omit_passed
    ids = set(passed.read_text().splitlines() if passed else ())

    def is_left_out(item):
        function, file = item.nodeid.partition("[")[0], item.nodeid.partition("::")[0]
        return item.nodeid in ids or function in names or file in names

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_terminal_summary(terminalreporter, config):
    if config.option.save_passed and not hasattr(config, "workerinput"):
        reports = terminalreporter.stats.get("passed", [])
        config.option.save_passed.write_text("".join(f"{each.nodeid}\n" for each in reports))
