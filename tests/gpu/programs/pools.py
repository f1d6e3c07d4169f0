"""CUDA graphs and MemPool, which have private pools. The bundled allocator serves the rest."""

import gc

import torch
from common import MIB, block, deterministic, digest, flush, limit, main, network
from torch._dynamo.utils import counters


def graph():
    model, batch = network().cuda(), torch.randn(4096, 256, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(captured):
            output = model(batch)
        for _ in range(3):
            torch.cuda.empty_cache()
            bystander = block(64).fill_(9)
            batch.normal_()
            captured.replay()
            torch.testing.assert_close(output, model(batch))
            assert bystander.min() == bystander.max() == 9
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    del captured, output
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


def mem_pool():
    pool, before = torch.cuda.MemPool(), torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        address = block(256).data_ptr()
        kept = block(64).fill_(4)
    assert kept.data_ptr() == address
    assert sum(segment["total_size"] for segment in pool.snapshot()) >= 256 * MIB
    assert torch.cuda.memory_reserved() >= before + 256 * MIB
    assert not address <= block(64).fill_(5).data_ptr() < address + 256 * MIB
    assert kept.max() == 4


def one_limit_for_both_caches():
    limit(torch.cuda.memory_reserved() // MIB + 700)
    block(500)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(500)
    del pool
    gc.collect()
    assert block(600).fill_(1).min() == 1


def _train_compiled(mode):
    deterministic()
    model = network().cuda()
    compiled, optimizer = torch.compile(model, mode=mode), torch.optim.AdamW(model.parameters())
    for step in range(12):
        torch.compiler.cudagraph_mark_step_begin()
        compiled(torch.randn(512, 256, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 6:
            flush()
    _assert_that_graphs_were_captured()
    return model


def _assert_that_graphs_were_captured():
    assert not counters["inductor"]["cudagraph_skips"]
    assert any(tuple(each["segment_pool_id"]) != (0, 0) for each in torch.cuda.memory_snapshot())


def reduce_overhead():
    print(digest(_train_compiled("reduce-overhead")))


def max_autotune():
    """It picks kernels by timing them, so its result is close and not identical."""
    layer = torch.nn.Linear(64, 64, bias=False, device="cuda")
    compiled, batch = torch.compile(layer, mode="max-autotune"), torch.randn(64, 64, device="cuda")
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(compiled(batch), layer(batch), atol=0.01, rtol=0.01)
    _assert_that_graphs_were_captured()


def static_cache():
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=1
    )
    config.num_attention_heads = config.num_key_value_heads = 2
    config.head_dim = 32
    model = transformers.LlamaForCausalLM(config).cuda().eval()
    for _ in range(2):
        prompt = torch.randint(3, 512, (2, 8), device="cuda")
        tokens = model.generate(
            prompt, min_new_tokens=16, max_new_tokens=16, cache_implementation="static"
        )
        print(tokens.tolist())
    _assert_that_graphs_were_captured()


if __name__ == "__main__":
    main(globals())
