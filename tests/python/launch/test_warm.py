"""A restart under the real command is warm where the script cannot tell, and cold elsewhere."""

import json
import os

import pytest

from instep import _C
from ranks import instep_command

SCRIPT = """\
import json, os, subprocess, sys
is_warm = "torch" in sys.modules
{preparation}
import numpy, torch

class Own: pass

child = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=-3, stderr=-3)
facts = dict(
    name=[__name__, Own.__module__, sys.modules["__main__"].Own is Own, __file__],
    arguments=sys.argv,
    path=sys.path,
    threads=torch.get_num_threads(),
    wrapper=torch.nn.parallel.DistributedDataParallel.__module__,
    variables=sorted(name for name in os.environ if "INDUCTOR" not in name),
    leads=os.getsid(0) == os.getpid(),
    parent=os.getppid(),
)
drawn = [torch.rand(()).item(), numpy.random.rand()]
print(json.dumps([is_warm, facts, drawn, child.pid]))
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] != os.environ["TORCHELASTIC_MAX_RESTARTS"])
"""


def starts(tmp_path, preparation, restarts):
    (tmp_path / "train.py").write_text(SCRIPT.format(preparation=preparation))
    done = instep_command("run", f"--max-restarts={restarts}", tmp_path / "train.py", "a b")
    assert done.returncode == 0, done.stderr
    return zip(*map(json.loads, done.stdout.splitlines()), strict=True)


def test_a_warm_start_looks_like_a_cold_one_and_nothing_outlives_the_launcher(tmp_path):
    are_warm, facts, drawn, children = starts(tmp_path, "", 2)
    assert are_warm == (False, True, True)
    assert facts[0] == facts[1] == facts[2]
    assert len({number for pair in drawn for number in pair}) == 6
    assert not any(map(_C.process_start, children))


@pytest.mark.skipif(os.cpu_count() < 2, reason="torch takes no more threads than cores")
def test_a_script_that_sets_a_variable_for_torch_starts_cold(tmp_path):
    are_warm, facts, _, _ = starts(tmp_path, "os.environ['OMP_NUM_THREADS'] = '2'", 1)
    assert are_warm == (False, False)
    assert [own["threads"] for own in facts] == [2, 2]
