"""Crashes of each kind, in tracebacks of our own, and the culprit that each gets."""

import json
import re

import pytest
from made_logs import (
    ADAM,
    BACKWARD,
    EPOCH,
    FORWARD,
    JOIN,
    LLAMA,
    LOSS,
    MAIN,
    NET,
    SFT,
    STEP,
    TO,
    advice,
    error,
    kinds,
    traceback,
)

PIPELINE = "diffusers/pipelines/flux/pipeline_flux.py:__call__"
MODELS, DECODERS = "transformers/models", "diffusers/models/autoencoders"


@pytest.mark.parametrize(
    ("frames", "size", "culprit", "first", "also", "never"),
    [
        ([*STEP, *LOSS], "9.27 GiB", "logits", "use_liger_kernel", "batch", "no_grad"),
        (
            ["/app/src/llamafactory/train/tuner.py:run_exp", *STEP, *LOSS],
            *("9.27 GiB", "logits", "enable_liger_kernel: true", "cutoff_len", "use_liger"),
        ),
        (
            [*STEP, f"{LLAMA}:eager_attention_forward", "torch/nn/functional.py:softmax"],
            *("16.00 GiB", "attention", '"sdpa"', "flash_attention_2", "spill"),
        ),
        ([MAIN, *ADAM], "224.00 MiB", "optimizer_state", "AdamW8bit", "LoRA", "batch|spill"),
        (
            [MAIN, "deepspeed/runtime/zero/stage_1_and_2.py:initialize_optimizer_states"],
            *("2.00 GiB", "optimizer_state", "offload_optimizer", "LoRA", "8bit|batch"),
        ),
        (
            [MAIN, "torch/optim/adam.py:step", "torch/optim/adam.py:_multi_tensor_adam"],
            *("224.00 MiB", "optimizer_state", "foreach=False", "shard", "batch"),
        ),
        ([MAIN, *TO], "448.00 MiB", "weights", "bfloat16", "shard", "batch|spill|checkpoint"),
        (
            [MAIN, "torch/distributed/fsdp/_flat_param.py:flatten_tensors"],
            *("14.14 GiB", "weights", "auto_wrap_policy", "smaller type", "batch"),
        ),
        ([MAIN, "torch/serialization.py:load"], "1.00 GiB", "weights", "map_location", "", "batch"),
        (
            [MAIN, *JOIN],
            *("14.20 GiB", "evaluation_outputs", "eval_accumulation_steps"),
            *("preprocess_logits_for_metrics", "train_batch"),
        ),
        (
            [*STEP, f"{LLAMA}:forward"],
            *(
                "2.00 GiB",
                "activations",
                "per_device_train_batch",
                "gradient_checkpointing",
                "LoRA",
            ),
        ),
        (
            [MAIN, "transformers/trainer.py:evaluation_loop", f"{LLAMA}:forward"],
            *("2.00 GiB", "activations", "per_device_eval_batch", "", "no_grad|checkpointing"),
        ),
        ([*STEP, *LOSS], "20.00 MiB", None, "per_device_train_batch", "", "liger"),
        ([MAIN, BACKWARD], "8.00 GiB", None, "the batch", "", "liger|no_grad"),
        ([SFT, *STEP, BACKWARD], "8.00 GiB", None, "liger", "train_batch", "should save"),
        ([SFT, *STEP, BACKWARD], "20.00 MiB", None, "train_batch", "", "liger"),
        ([MAIN, PIPELINE, NET], "2.00 GiB", "activations", "cpu_offload", "images", "no_grad"),
        (
            [*STEP, "transformers/integrations/sdpa_attention.py:sdpa_attention_forward"],
            *("16.00 GiB", "attention", "sdpa_kernel", "shorter", "spill"),
        ),
        (
            [MAIN, "torch/nn/modules/module.py:load_state_dict", "/srv/job/io.py:from_state_dict"],
            *("20.00 MiB", "weights", "bfloat16", "", "batch|Gather"),
        ),
        ([MAIN, "/srv/job/score.py:distances"], "8.00 GiB", None, "pieces", "batch", "checkpoint"),
        ([MAIN, "/srv/job/score.py:distances"], "20.00 MiB", None, "the batch", "", "pieces"),
        ([MAIN, EPOCH], "8.00 GiB", None, "the batch", "checkpoint", "pieces"),
        ([MAIN, TO[0]], "96.00 MiB", "weights", "bfloat16", "", "batch"),
        (
            [MAIN, "/usr/lib/python3.11/copy.py:deepcopy", "torch/nn/parameter.py:__deepcopy__"],
            *("256.00 MiB", "weights", "Copy the model before", "", "batch"),
        ),
        (
            [MAIN, "transformers/modeling_utils.py:resize_token_embeddings"],
            *("2.00 GiB", "weights", "Resize", "mean_resizing", "batch"),
        ),
        (
            [MAIN, "peft/utils/other.py:prepare_model_for_kbit_training"],
            *("224.00 MiB", "weights", "float32", "", "batch"),
        ),
        (
            [MAIN, "torch/optim/optimizer.py:load_state_dict"],
            *("224.00 MiB", "optimizer_state", "map_location", "8bit", "batch"),
        ),
        (
            [*STEP, f"{MODELS}/deberta_v2/modeling_deberta_v2.py:disentangled_attention_bias"],
            *("2.00 GiB", "attention", "shorter", "gradient_checkpointing", "(?i)sdpa|flash"),
        ),
        (
            [MAIN, f"{DECODERS}/autoencoder_kl_temporal_decoder.py:decode", NET],
            *("2.00 GiB", "activations", "decode_chunk_size", "", "tiling"),
        ),
        (
            [MAIN, f"{DECODERS}/vq_model.py:decode", f"{DECODERS}/vae.py:forward"],
            *("2.00 GiB", "activations", "the batch", "", "tiling"),
        ),
        (
            [MAIN, "diffusers/pipelines/ddpm/pipeline_ddpm.py:__call__", NET],
            *("2.00 GiB", "activations", "the batch", "", "offload"),
        ),
        (
            [MAIN, "transformers/generation/utils.py:_beam_search", NET],
            *("2.00 GiB", "activations", "the batch", "num_beams", "liger"),
        ),
        (
            [*STEP, "sentence_transformers/losses/MultipleNegativesRankingLoss.py:forward"],
            *("2.00 GiB", "activations", "CachedMultiple", "fewer negatives", "liger"),
        ),
        (
            [MAIN, "torch_geometric/nn/conv/gat_conv.py:forward"],
            *("2.00 GiB", "activations", "NeighborLoader", "the batch", "liger"),
        ),
        ([MAIN, NET, "torch/nn/functional.py:mse_loss"], "30.00 GiB", None, "shape", "", "LoRA"),
        ([MAIN, "/srv/job/scene.py:__init__"], "64.00 MiB", None, "being built", "batch", "pieces"),
        (
            [r"C:\Python310\lib\importlib\metadata\__init__.py:load", MAIN],
            *("64.00 MiB", None, "the batch", "", "map_location"),
        ),
        (["/srv/job/train.py:resume", NET], "64.00 MiB", None, "the batch", "", "map_location"),
        ([], "9.27 GiB", None, "Halve the batch", "no_grad", "liger"),
    ],
)
def test_the_place_of_a_failure_names_the_culprit_and_its_remedy(
    diagnose, frames, size, culprit, first, also, never
):
    answer = diagnose(traceback(frames, error(size)))
    assert (answer.to_json()["culprit"], kinds(answer)[0]) == (culprit, "card_full")
    assert first in answer.findings[0].next_step
    assert also in advice(answer)
    assert not re.search(never, advice(answer))
    assert "guess" not in answer.culprit_reason


def test_a_layer_that_meets_the_holes_is_not_the_culprit(diagnose):
    answer = diagnose(traceback([NET], error("2.00 GiB", live="32.00 GiB", holes="6.80 GiB")))
    assert (answer.culprit, kinds(answer)[0]) == (None, "fragmentation")


@pytest.mark.parametrize("cut_at", ["\0", "of which"], ids=["whole", "cut short"])
def test_a_request_beyond_any_gpu_is_a_wrong_size_and_no_tensors_fault(diagnose, cut_at):
    answer = diagnose(traceback([MAIN, NET], error("3000000.00 GiB").partition(cut_at)[0]))
    assert answer.culprit is None and "wrong size" in answer.findings[0].message
    assert "extension" in advice(answer) and "batch" not in advice(answer)


def test_a_weight_that_is_being_made_is_the_culprit(diagnose):
    code = "self.weight = nn.Parameter(torch.empty(rows, columns))"
    answer = diagnose(traceback(["/srv/job/net.py:__init__"], error("224.00 MiB"), code))
    assert answer.culprit == "weights" and "batch" not in advice(answer)


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ("logits = logits / cap", "logits"),
        ("logits = torch.tanh(logits)", "logits"),
        ("s = einsum('bid,bjd->bij', q[:, start:end], k)", "attention"),
        ("att = self.attn_dropout(att)", "attention"),
        ("attn=(q@k.transpose(-2,-1))/scale", "attention"),
        ("scores = torch.matmul(Q, K.transpose(-2, -1))", "attention"),
        ("energy  = torch.bmm(proj_query, proj_key)", "attention"),
        ("w = torch.matmul(q * scale, k.mT)", "attention"),
        ("w = self.drop(w.softmax(dim=-1))", "attention"),
        ("sim = q @ k.mT", "attention"),
        ("freq = seq @ kernel", "activations"),
        ("x = x.relu()", "activations"),
        ("", None),
    ],
)
def test_activations_are_blamed_only_where_the_line_of_code_shows_nothing_else(
    diagnose, code, culprit
):
    assert diagnose(traceback([NET], error("4.00 GiB"), code)).culprit == culprit


@pytest.mark.parametrize(
    ("code", "is_upload"),
    [
        ("self.images = images.cuda()", True),
        ("x = torch.tensor(rows).to(args.device)", True),
        ("distances = torch.cdist(x.to(device), y)", False),
    ],
)
def test_a_large_copy_to_the_gpu_may_be_a_whole_dataset(diagnose, code, is_upload):
    answer = diagnose(traceback(["/srv/job/data.py:prepare"], error("30.00 GiB"), code))
    assert ("whole dataset" in answer.findings[0].next_step) == is_upload


def test_a_failure_is_placed_in_the_job_and_not_in_pythons_own_library(diagnose):
    frames = [MAIN, "/usr/lib/python3.11/copy.py:deepcopy", "torch/nn/parameter.py:__deepcopy__"]
    assert "It failed at train.py" in diagnose(traceback(frames, error("1.00 GiB"))).summary


@pytest.mark.parametrize(
    ("before", "culprit"),
    [
        ("attn = torch.bmm(q, k.mT)\n", "attention"),
        ("attn = torch.bmm(q, k.mT)\n       ^^^^^^^^^^\n", "attention"),
        ("return self._apply(lambda t: t.cuda(device)) ", "weights"),
        ("denom = exp_avg_sq.sqrt().add_(eps)\n", "optimizer_state"),
        ("x, _ = self.self_attn(x, x, x)\n", "attention"),
        ("attn = torch.bmm(q, k.mT)\nstep 7: loss 2.5\n", None),
        (traceback(["torch/nn/modules/conv.py:_conv_forward"], ""), "activations"),
        (traceback(["torch/nn/functional.py:batch_norm"], ""), "activations"),
    ],
)
def test_a_paste_may_hold_only_the_end_of_the_traceback(diagnose, before, culprit):
    assert diagnose(before + error("8.00 GiB")).culprit == culprit


def test_a_line_of_code_is_a_guess_and_is_never_repeated(diagnose):
    code = "attn = torch.matmul(q, k.transpose(-1, -2))  # hf_secretsecret"
    answer = diagnose(traceback(["/srv/job/net.py:forward"], error("16.00 GiB"), code))
    assert answer.culprit == "attention"
    assert "guess from names" in answer.culprit_reason
    assert "secret" not in json.dumps(answer.to_json())


def test_a_neighbour_that_takes_much_of_the_card_clears_the_job(diagnose):
    others = "Process 7 has 30.00 GiB memory in use. Process 8 has 9.40 GiB memory in use. "
    log = traceback([MAIN, *TO], error("448.00 MiB", live="9.00 GiB", others=others))
    alone, ranks = diagnose(log), diagnose(re.sub("(?m)^", "[rank1]: ", log))
    assert (kinds(alone), alone.culprit) == (["other_process"], None)
    assert "set_device" not in advice(alone)
    assert "set_device(local_rank)" in ranks.findings[0].next_step


def test_a_phase_is_a_guess_from_names_and_yields_to_an_optimizer_on_the_stack(diagnose):
    named = "/srv/job/tune.py:evaluate_config"
    guessed = diagnose(traceback([named], error("1.00 GiB")))
    assert "guess" in guessed.findings[-1].message
    assert kinds(diagnose(traceback([named, *ADAM], error("1.00 GiB")))) == ["card_full"]


@pytest.mark.parametrize(
    ("frames", "ending", "culprit", "first"),
    [
        (FORWARD, error("2.00 GiB").partition(" Of the")[0], "activations", "Halve"),
        (FORWARD, error("2.00 GiB").partition(", and")[0], "activations", "Halve"),
        (FORWARD, error("2.00 GiB").partition(" GPU")[0], "activations", "Halve"),
        (LOSS, error("20.00 MiB").partition(" GPU")[0], None, "Halve"),
        (FORWARD, "RuntimeError: CUDA error: out of memory", None, "Halve"),
        (LOSS, "RuntimeError: CUDA error: out of memory", "logits", "in chunks"),
        (["torch/serialization.py:load"], "CUDA error: out of memory", "weights", "map_location"),
        ([MAIN, *TO], "RuntimeError: CUDA error: out of memory", None, "what else runs"),
        (["transformers/masking_utils.py:and_mask"], error("16.00 GiB"), "attention", "shorter"),
        (["vllm/v1/gpu_model_runner.py:profile_cudagraph_memory"], error("1 GiB"), None, "eager"),
        ([MAIN], "Bus error. Its workers are out of shared memory.", None, "--shm-size"),
    ],
)
def test_the_frames_count_also_where_figures_are_missing(diagnose, frames, ending, culprit, first):
    answer = diagnose(traceback(frames, ending))
    assert answer.culprit == culprit
    assert first in answer.findings[0].next_step


@pytest.mark.parametrize(
    ("code", "culprit"), [("kl = t_logp.exp() * gap", "logits"), ("y = logpdf(x)", "activations")]
)
def test_log_probabilities_are_logits(diagnose, code, culprit):
    assert diagnose(traceback([MAIN, NET], error("4.00 GiB"), code)).culprit == culprit


def test_only_the_line_that_made_the_request_names_its_tensor(diagnose):
    def culprit(*frames):
        log = traceback(frames, error("4.00 GiB"))
        return diagnose(log.replace("...", "y = self.lm_head(self.body(x))", 1)).culprit

    net, linear = "/srv/job/net.py:forward", "torch/nn/modules/linear.py:forward"
    assert culprit(net, "accelerate/hooks.py:new_forward", linear) == "logits"
    assert culprit(net, "/srv/job/body.py:forward", linear) == "activations"
    attend = "torch/nn/functional.py:multi_head_attention_forward"
    assert culprit(MAIN, net, attend, "torch/nn/functional.py:_in_projection") == "activations"


@pytest.mark.parametrize(("other", "is_a_rank"), [("19.60 GiB", True), ("17.00 GiB", False)])
def test_a_process_of_the_same_size_on_gpu_0_may_be_a_rank(diagnose, other, is_a_rank):
    others = f"Process 7 has {other} memory in use. This process has 19.70 GiB memory in use. "
    answer = diagnose(error("448.00 MiB", live="19.00 GiB", others=others))
    assert ("set_device" in answer.findings[0].next_step) == is_a_rank


def test_frames_are_read_from_a_terminals_cut_lines_and_from_a_table(diagnose):
    lines = traceback([*STEP, *LOSS], error("9.27 GiB"), "logits = logits.float()").splitlines()
    whole = diagnose("\n".join(lines))
    assert whole.culprit == "logits"
    for width in (50, 67):
        cut = (line[at : at + width] for line in lines for at in range(0, len(line) + 1, width))
        assert diagnose("\n".join(filter(None, cut))).summary == whole.summary
    cells = (line.replace('"', '""') for line in lines)
    assert diagnose("".join(f'1700000000,"{cell}"\n' for cell in cells)).summary == whole.summary


def test_a_shortened_frame_that_is_the_longest_line_is_not_taken_to_be_cut(diagnose):
    frame = 'File "models/backbones/own_network.py", line 702, scores = (q @ k.transpose(-2, -1))'
    answer = diagnose(f"{frame}\ntorch.cuda.OutOfMemoryError: CUDA out of memory.\n")
    assert "own_network.py:702" in answer.summary
