import pytest

from knobs.backends.launch.lookups import study


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("lambda a: 4", ()),
        ("lambda a: a['x'] % a['y'] == a['x']", ("x", "y")),
        ("lambda a, n=3: (n, a['x'].shape[0])", ("x",)),
        ("lambda a: a['x'] if a['y'] else a['z']", ("y", "x", "z")),
        ("lambda a: a", None),
        ("lambda a: a.get('x')", None),
        ("lambda a: 'x' in a", None),
        ("lambda a: a[NAME]", None),
        ("lambda a: a['x' if ON else 'y']", None),
        ("lambda a: a[0]", None),
        ("lambda a: helper(**a)", None),
        ("lambda a, n=3: helper(a, n)", None),
        ("lambda a: [a[name] for name in 'xy']", None),
        ("lambda a: lambda: a['x']", None),
        ("lambda a: (a := OTHER)['x']", None),
        ("lambda a: eval('a')", None),
        ("lambda *a: a[0]['x']", None),
    ],
)
def test_only_fixed_names_count_as_all_that_a_function_reads(source, keys):
    assert study(eval(source).__code__)[0] == keys
