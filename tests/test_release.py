"""A program written against a release keeps working: its names, parameters and flags remain."""

import json

import pytest

import dali_jax_sharding as djs
from dali_jax_sharding.cli.parser import make_parser
from tests import released
from tests.helpers import ROOT

SURFACE = json.loads((ROOT / "tests" / "samples" / "surface-2f30352.json").read_text())


def by_position(parameters):
    return [one for one in parameters if one[1] != "KEYWORD_ONLY"]


@pytest.mark.parametrize("name", SURFACE["callables"])
def test_a_released_name_keeps_its_parameters(name):
    before, now = SURFACE["callables"][name], released.callables()[name]
    if before is None:
        assert now is None
        return
    assert by_position(now)[: len(by_position(before))] == by_position(before)
    assert [one for one in now if one in before] == before
    assert all(default is not None for *_, default in (one for one in now if one not in before))


def test_the_released_flags_keep_their_defaults():
    now = released.flags()
    assert {flag: now.get(flag) for flag in SURFACE["flags"]} == SURFACE["flags"]


@pytest.mark.parametrize("command", ["check", "preview", "bench", "doctor", "demo"])
def test_a_released_flag_can_still_be_shortened(command):
    parse = make_parser().parse_args
    start = [command, "DATA"] if f"{command} DATA" in SURFACE["flags"] else [command]
    flags = {
        key.split()[1]: nargs
        for key, (nargs, _) in SURFACE["flags"].items()
        if key.startswith(f"{command} --")
    }
    for flag in flags.keys() - {"--help"}:
        values = [] if flags[flag] == 0 else ["3"]
        for short in (flag[:end] for end in range(3, len(flag))):
            if [one for one in flags if one.startswith(short)] == [flag]:
                assert parse([*start, short, *values]) == parse([*start, flag, *values]), short


def test_what_the_package_has_besides_its_names():
    assert issubclass(djs.DataError, RuntimeError)
    assert djs.orbax.IteratorSave.__name__ == "IteratorSave"
    assert {*djs.__all__, "__version__"} <= set(dir(djs))
    with pytest.raises(AttributeError, match="no attribute 'laod'"):
        _ = djs.laod
