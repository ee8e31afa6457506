import copy
import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist

import fastvar
from fastvar.config.training import TrainConfig
from fastvar.data.batch import DeferredClips
from fastvar.devices.distributed import ProcessGroup
from fastvar.inference import scoring_graphs
from fastvar.inference.scoring import embed_videos
from fastvar.training.step import train_step
from fastvar.training.step.train_step import TrainStep
from tests.training.step.test_train_step import create_small_network, make_batch

GPU = torch.device("cuda", 0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def train_steps(trainer, batch_sizes, convert=lambda clips: clips):
    for seed, batch_size in enumerate(batch_sizes):
        clips, labels = (tensor.to(trainer.device) for tensor in make_batch(batch_size, seed))
        trainer(convert(clips), labels, 6)
    return trainer.get_state()


def create_step(device, **settings):
    return TrainStep(
        create_small_network().to(device), TrainConfig(lr=0.05, batch_size=6, **settings), torch.device(device)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_step_renders_deferred_clips(device):
    sizes = [6, 6, 3] * 4
    expected = train_steps(create_step(device, cuda_graph=False), sizes, torch.sin)
    deferred = create_step(device)
    actual = train_steps(deferred, sizes, lambda plans: DeferredClips(plans, torch.sin))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert device == "cpu" or len(deferred.graphs.captured) == 2


@pytest.mark.gpu
def test_step_recaptures_after_releasing_scarce_memory(monkeypatch):
    sizes = [6, 6, 6, 6, 3, 6, 6, 2, 6]
    expected = train_steps(create_step(GPU, cuda_graph=False), sizes)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    scarce = create_step(GPU)
    torch.testing.assert_close(train_steps(scarce, sizes), expected, atol=1e-4, rtol=1e-4)
    assert len(scarce.graphs.captured) == 1
    scarce.graphs.release_scarce_memory()
    assert not scarce.graphs.captured


@pytest.mark.gpu
def test_step_continues_eagerly_with_a_notice_if_capture_fails(capsys):
    expected = train_steps(create_step(GPU, cuda_graph=False), [6] * 5)
    synchronizing = create_step(GPU)
    synchronizing.network.register_forward_hook(lambda module, inputs, logits: logits + 0 * logits.sum().item())
    torch.testing.assert_close(train_steps(synchronizing, [6] * 5), expected, atol=1e-4, rtol=1e-4)
    assert "without a CUDA graph" in capsys.readouterr().err
    assert torch.rand(8, device=GPU).std() > 0
    later = create_step(GPU)
    torch.testing.assert_close(train_steps(later, [6] * 5), expected, atol=1e-4, rtol=1e-4)
    assert later.graphs.captured


@pytest.mark.gpu
@pytest.mark.parametrize(("free_bytes", "expected"), [(0, True), (1 << 40, False)])
def test_step_recomputes_activations_only_without_free_memory(monkeypatch, free_bytes, expected):
    monkeypatch.setattr(train_step, "get_free_bytes", lambda device: free_bytes)
    trainer = create_step(GPU)
    train_steps(trainer, [6])
    assert trainer.recomputes_activations == expected


def test_recomputation_does_not_change_an_update():
    network, clips = fastvar.create_model("mcn", 3, width=0.125), torch.randn(2, 2, 3, 32, 32)
    steps = [TrainStep(copy.deepcopy(network), TrainConfig(), torch.device("cpu")) for _ in range(2)]
    steps[1].recomputes_activations = False
    for trainer in steps:
        torch.manual_seed(0)
        trainer(clips, torch.arange(2))
    torch.testing.assert_close(*(trainer.get_state() for trainer in steps), atol=0, rtol=0)


def run_rank(rank, directory):
    """Gloo lets two processes share one GPU. In step 4, rank 1 has no clips while rank 0 replays its graphs."""
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    trainer = TrainStep(
        create_small_network(norm=False).to(GPU), TrainConfig(lr=0.05, batch_size=6), GPU, group=ProcessGroup(rank, 2)
    )
    for seed in range(6):
        video_count = 3 if seed == 4 else 6
        clips, labels = (tensor.to(GPU)[3 * rank : 3 * rank + 3] for tensor in make_batch(video_count, seed))
        trainer(clips, labels, 6, video_count)
    assert trainer.graphs.captured
    torch.save(trainer.get_state(), f"{directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.gpu
def test_two_processes_with_graphs_match_one_without(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", os.environ.get("PYTHONPATH", "")]))
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    single = TrainStep(
        create_small_network(norm=False).to(GPU), TrainConfig(lr=0.05, batch_size=6, cuda_graph=False), GPU
    )
    expected = train_steps(single, [6, 6, 6, 6, 3, 6])
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
def test_scoring_graphs_match_eager_passes_and_follow_the_weights():
    network = fastvar.create_model("mcn", 3, backbone="resnet18", width=0.25).to(GPU).eval()
    clips = torch.randn(14, 2, 64, 64, 3, device=GPU).movedim(-1, 2)
    eager = embed_videos(network, clips[:4], 1, torch.float32)
    replayed = embed_videos(network, clips.flip(0), 1, torch.float32).flip(0)
    assert all(scoring_graphs._graphs[network].captured.values()) and scoring_graphs._graphs[network].captured
    torch.testing.assert_close(replayed[:4], eager, atol=0, rtol=0)
    network.backbone.bn1.bias.data += 1
    expected = embed_videos(copy.deepcopy(network), clips[:4], 1, torch.float32)
    assert not torch.equal(expected, eager)
    torch.testing.assert_close(embed_videos(network, clips[:4], 1, torch.float32), expected, atol=0, rtol=0)
    reference = weakref.ref(network)
    del network
    gc.collect()
    assert reference() is None
