"""The work that the probe counts, in real CPU jobs. Each case is a forked process: a rank."""

import subprocess
import sys

import pytest
from trial_jobs import ranks_of, run_script

# A case is one micro-batch: it takes the batch size, and returns a loss.
JOB = """
import atexit, collections, copy, io, os, pickle, sys
import torch, torch._dynamo
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.set_num_threads(1)

class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, width), nn.Linear(width, 20)
    def forward(self, input_ids, **others):
        return self.head(self.embed(input_ids)).sum()

class Unpacks(Model):
    def forward(self, batch, find):
        return super().forward(find(batch))

ids = lambda *shape: torch.zeros(shape, dtype=torch.long)
model, unpacks, teacher = Model(), Unpacks(), Model(64).requires_grad_(False).eval()
places, prompt = nn.Embedding(5, 16), nn.Embedding(3, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

def plain(n): return model(ids(n, 5))
def keywords(n):
    beside = {"position_ids": ids(1, 5), "attention_mask": ids(50, 50), "labels": ids(n)}
    return model(**beside, input_ids=ids(n, 5))
def mapping(n):
    beside = {"mask": ids(9, 9), "step": ids(), "batch_idx": ids(7), "bboxes": ids(7, 4)}
    batch = collections.UserDict(**beside, tokens=ids(n, 5))
    return unpacks(batch, lambda batch: batch["tokens"])
def pair(n): return unpacks((ids(n, 5), ids(n)), lambda batch: batch[0])
def list_of_samples(n):
    samples = [{"image": ids(1, 5)} for _ in range(n)]
    return unpacks(samples, lambda batch: torch.cat([one["image"] for one in batch]))
def opaque(n): return unpacks(lambda: ids(n, 5), lambda batch: batch())
def sequence_first(n): return model(ids(5, n))
def packed(n): return model(cu_seq_lens=ids(n + 1), input_ids=ids(1, 5 * n))
def beside_others(n):
    return nn.MSELoss()(teacher(ids(7, 7)) + model(ids(n, 5)), torch.zeros(()))
def parts(n): return model.head(places(ids(5)) + model.embed(ids(n, 5))).sum()
def direct(n): return model.forward(ids(n, 5))
def prompted(n): return teacher.head(prompt(ids(3)).expand(n, 3, 64)).sum()
def recomputed(n): return checkpoint(model, ids(n, 5), use_reentrant=False)
def never_in_training_mode(n): return model.train(False)(ids(n, 5))
twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
def copied(n): return twin(ids(n, 5))
def wrapped(n, made=[]):
    if not made:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        made.append(nn.parallel.DistributedDataParallel(model))
    return made[0](ids(n, 5))

def note(graph, _):
    print("graph", [node.name for node in graph.graph.nodes], flush=True)
    return graph
class Breaks(Model):
    def __call__(self, *args):
        return super().__call__(*args)
    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        torch._dynamo.graph_break()
        return self.head(hidden).sum()
hooked, in_place, breaks = Model(), Model(), Breaks()
hooked.head.register_forward_hook(lambda _module, _inputs, output: output + 1)
whole = torch.compile(hooked, backend=note, fullgraph=True)
in_place.compile(backend=note)
def compiled(n): return whole(ids(n, 5))
def compiled_in_place(n): return in_place(ids(n, 5))
@torch.compile(backend=note, fullgraph=True)
def compiled_step(n): return hooked(ids(n, 5)) + teacher.eval()(ids(n, 5))
@torch.compile(backend=note)
def compiled_with_a_break(n): return breaks(ids(n, 5))

def train(case):
    for step, size in enumerate((4, 4, 3)):
        for _ in range(2):
            case(size).backward()
        optimizer.step()
        if step == 0 and case is plain:
            with torch.no_grad():
                model(ids(9, 9))
            model.eval()(ids(9, 9))
            model.train()
        if step == 1 and case is plain:
            torch.save(model.state_dict(), io.BytesIO())

for size in (2, 3):  # Or each fork would start the compiler anew.
    torch.compile(teacher, backend="eager")(ids(size, 5))
for name in sys.argv[1:]:
    if not os.fork():
        train(globals()[name])
        print(name, dict(torch._dynamo.utils.counters["stats"]), flush=True)
        print(len(torch._dynamo.utils.counters["graph_break"]), "breaks", flush=True)
        atexit._run_exitfuncs()
        os._exit(0)  # Taking torch apart is slow.
    assert os.wait()[1] == 0
"""

SAMPLES = [8, 8, 6]
BY_ROWS = (SAMPLES, [5 * n for n in SAMPLES])
EAGER = {
    **dict.fromkeys(["plain", "keywords", "mapping", "pair", "list_of_samples"], BY_ROWS),
    **dict.fromkeys(["beside_others", "recomputed", "never_in_training_mode", "wrapped"], BY_ROWS),
    **dict.fromkeys(["opaque", "parts", "direct"], (SAMPLES, [5 * 16 * n for n in SAMPLES])),
    "copied": BY_ROWS,
    "sequence_first": ([10] * 3, BY_ROWS[1]),
    "packed": ([2] * 3, BY_ROWS[1]),
    "prompted": (SAMPLES, [3 * 64 * n for n in SAMPLES]),
}
COMPILED = {
    **dict.fromkeys(["compiled", "compiled_in_place", "compiled_with_a_break"], BY_ROWS),
    "compiled_step": ([], []),
}
CASES = COMPILED | EAGER


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    command = [sys.executable, "train.py", *CASES]
    return folder, run_script(folder, JOB, command=command, steps=4, mode="survey")


def test_rows_and_elements_follow_the_batch_however_it_reaches_the_model(trial):
    ranks = dict(zip(CASES, ranks_of(trial[1]), strict=True))
    assert {name: (r.rows_per_step, r.elements_per_step) for name, r in ranks.items()} == CASES
    assert all(rank.passes_per_step == [2, 2, 2] for rank in ranks.values())
    assert {name: r.phase_steps for name, r in ranks.items() if r.phase_steps} == {"plain": [1, 2]}


def test_counting_changes_no_graph_of_a_compiled_model(trial):
    folder, _ = trial
    command = [sys.executable, "train.py", *COMPILED]
    alone = subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)
    assert alone.count("graph [") >= 8
    assert (folder / "trial/log.txt").read_text()[: len(alone)] == alone


GRAPHS = """
import torch
model, loader = torch.nn.Bilinear(1, 1, 1), torch.utils.data.DataLoader(torch.ones(10, 1), 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
while True:
    for batch in loader:
        model(batch, input2=batch).sum().backward()
        optimizer.step()
    scores = [model(batch, batch).sum().item() for batch in loader]
"""


def test_the_loaders_samples_count_only_where_a_backward_pass_follows(tmp_path):
    (rank,) = run_script(tmp_path, GRAPHS, steps=6).ranks
    assert rank.loaded_samples_per_step == [4, 4, 2] * 2
    assert rank.largest_inputs == [4, 4, 4]


def test_a_sampler_that_goes_on_beyond_its_length_keeps_giving_whole_batches(tmp_path):
    endless = "class S(list): __iter__ = lambda _: iter(int, 1)\n"
    script = endless + GRAPHS.replace("1), 4)", "1), 4, sampler=S(range(8)))")
    assert run_script(tmp_path, script, steps=6).ranks[0].loaded_samples_per_step == [4] * 6


READS = """
import itertools, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
main, small = (torch.utils.data.DataLoader(torch.ones(count, 1), 4) for count in (10, 5))
def ahead():
    for batch, _ in itertools.pairwise(itertools.chain(main, [None])):
        yield batch
def endless(loader):
    while True:
        yield from loader
zipped = map(torch.cat, zip(endless(main), endless(small)))
while True:
    for batch in BATCHES:
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("batches", "samples", "epochs"),
    [("ahead()", [4, 2, 4, 4, 2], [3]), ("zipped", [5, 6, 5, 8, 3], [3, 2])],
)
def test_samples_count_in_the_step_that_trains_on_them(tmp_path, batches, samples, epochs):
    (rank,) = run_script(tmp_path, READS.replace("BATCHES", batches), steps=6).ranks
    assert rank.loaded_samples_per_step[1:] == samples
    assert (rank.epoch_steps, rank.epoch_steps_by_loader) == (3, epochs)


def test_a_loader_that_is_only_peeked_at_has_no_say_in_the_epoch(tmp_path):
    peeking = "for n, batch in enumerate(endless(main)) if n < 5 or len(next(iter(large)))"
    job = READS.replace("BATCHES", f"(batch {peeking})")
    job = job.replace("def ahead", "large = torch.utils.data.DataLoader(range(99))\ndef ahead")
    assert run_script(tmp_path, job, steps=6).ranks[0].epoch_steps_by_loader == [3]
