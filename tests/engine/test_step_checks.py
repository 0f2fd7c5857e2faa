import json

import pytest

from headrace.benchmarks import step_checks


@pytest.mark.parametrize(
    ("options", "contenders"),
    [
        ([], {"engine", "bare"}),
        (["--check=defaults", "--choice=ema.decay=0.9"], {"default", "ema.decay=0.9"}),
        (["--check=optimisers"], {"sgd", "sgd, unfused", "rmsprop", "rmsprop, unfused"}),
    ],
)
def test_each_check_times_its_contenders(data, capsys, options, contenders):
    tiny = (f"data.train={data}/train", f"data.val={data}/val", "data.workers=0", "run.device=cpu")
    step_checks.main([*options, "--network=resnet8", "--steps=1", *tiny, "data.batch_size=4"])
    times = json.loads(capsys.readouterr().out)["resnet8"]["ms_per_step"]
    assert contenders <= times.keys() and min(times.values()) > 0
