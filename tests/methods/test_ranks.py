from signal import SIGTERM

import pytest
from method_toys import ATOMNAS, HRNAS, PRUNE, QUANTISED, SLIMMABLE, UNIVERSAL, WITHER
from runs import assert_same_end


@pytest.mark.parametrize(
    ("keys", "hooks"),
    [
        pytest.param(SLIMMABLE, [], id="slimmable"),
        pytest.param([*UNIVERSAL, "method.sampling=nonuniform"], [], id="us_slimmable"),
        pytest.param(ATOMNAS, [WITHER, PRUNE], id="atomnas"),
        pytest.param(HRNAS, [WITHER, PRUNE], id="hrnas"),
        *(pytest.param(keys, [], id=name) for name, keys in QUANTISED.items()),
    ],
)
def test_two_ranks_reduce_once_by_hand_and_resume_exactly(make_run, tmp_path, keys, hooks):
    def strike(step):
        return f"{{kind: 'toys:Strike', step: {step}, name: SIGTERM, marker: {tmp_path}/{step}}}"

    # A shrink or a change of bit-widths comes at step 6: stop once before it, and once after.
    changes = hooks or any(word in keys[-1] for word in ("policy", "assign_at", "fold_at"))
    stops = (4, 8) if changes else (4,)
    listed = ", ".join(["{kind: 'method_toys:Audit'}", *hooks, *(strike(s - 1) for s in stops)])
    keys = [*keys, f"hooks=[{listed}]", "--import=method_toys"]
    stopped = make_run(*keys)
    for step in stops:
        assert stopped.start(2).wait() == [128 + SIGTERM] * 2, stopped.errors()
        assert stopped.load()["step"] == step
    unbroken = make_run(*keys).finish(2)
    assert_same_end(stopped.finish(2), unbroken)

    steps = unbroken.seen()
    assert len(steps) == 2 * 12
    for step in steps:
        assert step["error"] < 1e-6 and step["ranks_differ"] and step["reductions"] == 1
    assert steps[-1]["all_used"]
    assert (steps[-1]["parameters"] < steps[0]["parameters"]) == bool(hooks)
