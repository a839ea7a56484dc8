"""What `VllmSync` proves before it pauses a server, and after it has updated one."""

import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import grpc
import pytest
import torch
from fake_vllm import FakeVllm
from google.protobuf.unknown_fields import UnknownFieldSet
from modelexpress_rl import refit_pb2 as theirs
from safetensors.torch import save_file
from support import publisher, until
from test_sync import following

from mx_plugins import ConfigError, ControlServer, LayoutError, VllmSync
from mx_plugins.protocol import refit_pb2 as pb
from mx_plugins.protocol.control import Control
from mx_plugins.protocol.rpc import CONTROL

ATTENTION = "model.layers.0.self_attn"
SHAPES = {
    "w": (8,),
    "model.embed_tokens.weight": (10, 4),
    f"{ATTENTION}.q_proj.weight": (4, 4),
    f"{ATTENTION}.k_proj.weight": (2, 4),
    f"{ATTENTION}.v_proj.weight": (2, 4),
    f"{ATTENTION}.o_proj.weight": (4, 4),
}
OUTLINE = """\
LlamaForCausalLM(
  (model): LlamaModel(
    (embed_tokens): VocabParallelEmbedding(num_embeddings=10, embedding_dim=4, org_vocab_size=10, tp_size=2)
    (layers): ModuleList(
      (0): LlamaDecoderLayer(
        (self_attn): LlamaAttention(
          (qkv_proj): QKVParallelLinear(in_features=4, output_features=4, bias=False, tp_size=2, gather_output=False)
          (o_proj): RowParallelLinear(in_features=2, output_features=4, bias=False, tp_size=2, reduce_results=True)
        )
      )
    )
  )
  (logits_processor): LogitsProcessor(vocab_size=10, org_vocab_size=10, scale=1.0, logits_as_input=False)
)"""


@pytest.fixture
def vllm():
    with ExitStack() as stack:
        yield lambda *args, **config: stack.enter_context(closing(FakeVllm(*args, **config)))


def tensors(shapes, value=0):
    return {name: torch.full(shape, float(value)) for name, shape in shapes.items() if shape}


@contextmanager
def training(url, shapes=SHAPES, step=1, **settings):
    """Yields the label of the one version that it has published."""
    with closing(publisher(url, **settings)) as trainer:
        trainer.bind(tensors(shapes, step))
        publication = trainer.publish(step)
        publication.wait()
        yield f"{step}@{publication.version_id.split('/')[1]}"


def saved(folder, shapes=SHAPES, **config):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 1} | config))
    save_file(tensors(shapes), folder / "model.safetensors")
    return folder


def without_server_info(server):
    server.before["server_info"] = lambda: 1 / 0
    return server


def test_the_weight_version_starts_with_the_step_and_the_run(url, vllm):
    server = without_server_info(vllm(2))
    with training(url, step=7) as label, VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 7}
    assert server.version.split()[0] == label and server.values == [7, 7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{ATTENTION}.k_proj.weight": None}, "it lacks model.layers.0.self_attn.k_proj.weight"),
        ({"model.embed_tokens.weight": (12, 4)}, "model.embed_tokens.weight is (12, 4), not (10, 4)"),
        ({f"{ATTENTION}.o_proj.weight": (4, 2)}, "o_proj.weight is (4, 2), not (4, 4)"),
        ({"v_head.weight": (1, 4)}, "the model has no place for v_head.weight"),
    ],
)
def test_a_version_that_does_not_fit_is_refused_before_the_pause(url, vllm, tmp_path, changes, message):
    servers = [without_server_info(vllm(checkpoint=saved(tmp_path))), vllm(outline=OUTLINE)]
    with VllmSync("m", [server.url for server in servers], url) as fleet:
        with training(url, SHAPES | changes):
            assert set(fleet.sync().values()) == {None}
        for server in servers:
            assert isinstance(fleet.errors[server.url], LayoutError) and message in str(fleet.errors[server.url])
            assert "pause" not in server.calls
        with training(url, step=2):
            assert set(fleet.sync().values()) == {2} and not fleet.errors


def test_a_later_run_must_have_the_tensors_of_one_that_the_server_took(url, vllm):
    server = vllm()
    with VllmSync("m", server.url, url) as fleet:
        with training(url):
            fleet.sync()
        with training(url, SHAPES | {f"{ATTENTION}.v_proj.weight": None}, step=2):
            assert fleet.sync() == {server.url: 1}
        assert "it lacks" in str(fleet.errors[server.url]) and server.calls.count("pause") == 1


def test_what_a_checkpoint_and_a_trainer_may_differ_in_is_no_misfit(url, vllm, tmp_path):
    experts = "model.layers.0.mlp.experts"
    stored = {f"{experts}.{number}.down_proj.weight": (4, 3) for number in range(2)}
    stored |= {"model.layers.1.eh_proj.weight": (4, 8), "mtp.fc.weight": (4,), f"{ATTENTION}.rotary_emb.inv_freq": (2,)}
    server = vllm(checkpoint=saved(tmp_path, SHAPES | stored, tie_word_embeddings=True))
    published = SHAPES | {f"{experts}.down_proj": (2, 4, 3), "lm_head.weight": (10, 4)}
    with training(url, published), VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 1}, fleet.errors


@pytest.mark.parametrize("shown_by", ["checkpoint", "outline"])
def test_stored_fp8_is_refused_and_fp8_made_at_load_time_is_not(url, vllm, tmp_path, shown_by):
    if shown_by == "checkpoint":
        stored = vllm(checkpoint=saved(tmp_path, quantization_config={"quant_method": "fp8"}))
    else:
        stored = vllm(outline=OUTLINE.replace("Linear(", "Linear(quant=Fp8LinearMethod, "))
    online = vllm(outline=OUTLINE.replace("Linear(", "Linear(quant=Fp8PerTensorOnlineLinearMethod, "))
    with training(url):
        refusal = pytest.raises(ConfigError, match=r"(?i)checkpoint is quantised with fp8")
        with VllmSync("m", without_server_info(stored).url, url) as fleet, refusal:
            fleet.sync()
        with VllmSync("m", online.url, url) as fleet:
            assert fleet.sync() == {online.url: 1}
    assert "pause" not in stored.calls


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("plugin", "follows by itself and needs no sync"),
        ("no backend", "--weight-transfer-config"),
        ("old vLLM", "pip install vllm==0.36.0"),
        ("new reader", "pip install modelexpress==0.7.0"),
        ("incomplete reader", "pip install modelexpress==0.7.0"),
    ],
)
def test_a_wrong_server_is_told_what_to_change(url, vllm, fault, message):
    server = without_server_info(vllm(2, release="0.33.0" if fault == "old vLLM" else "0.36.0"))
    if fault == "no backend":
        server.config["weight_transfer_config"] = None
    if fault == "incomplete reader":
        server.before["init_weight_transfer_engine"] = lambda: importlib.import_module("modelexpress.absent")
    if fault == "new reader":
        server.workers[0].refusal = "trainer publication requires trainer_mesh_id"
    with training(url) as label, VllmSync("m", server.url, url) as fleet:
        if fault == "plugin":
            server.version = label
        with pytest.raises(ConfigError, match=message):
            fleet.sync()
    assert "pause" not in server.calls and (fault != "plugin" or server.version == label)


def test_one_worker_of_an_older_vllm_is_still_updated(url, vllm):
    server = vllm(release="0.33.0")
    with training(url), VllmSync("m", server.url, url) as fleet:
        assert fleet.sync() == {server.url: 1}


def test_a_shutdown_after_many_good_updates_is_noticed(url, vllm):
    server = vllm(2)
    with VllmSync("m", server.url, url) as fleet:
        with training(url) as label:
            fleet.sync()
        server.handle("shutdown_weight_transfer_engine", {}, {})
        with training(url, step=2):
            for message in ("shut its transfer engine down", "accepts updates without applying them"):
                assert fleet.sync() == {server.url: 1}
                assert message in str(fleet.errors[server.url]) and not server.paused
    assert server.version.split()[0] == label


def test_no_pause_comes_until_every_worker_has_found_a_restarted_control_plane(vllm):
    server = vllm(2)
    with ExitStack() as stack:
        first = stack.enter_context(ControlServer(port=0))
        url = first.address
        fleet = stack.enter_context(following(url, server.url))
        with training(url):
            until(lambda: fleet.steps[server.url] == 1)
        first.close()
        server.workers[1].reader.connected = False
        with ControlServer(port=int(url.rpartition(":")[2])), training(url, step=2):
            until(lambda: "1 of the 2 workers" in str(fleet.errors))
            assert server.calls.count("pause") == 1 and server.values == [1, 1]
            server.workers[1].reader.connected = True
            until(lambda: fleet.steps[server.url] == 2 and not server.paused)
    assert server.calls.count("pause") == server.calls.count("update_weights") == 2


def test_a_server_is_resumed_if_the_trainer_ends_during_its_pause(url, vllm):
    server = vllm(2)
    with ExitStack() as trainer, VllmSync("m", server.url, url) as fleet:
        trainer.enter_context(training(url, timeout=2))  # For so long its close waits for the server.
        server.before["pause"] = trainer.close
        assert fleet.sync() == {server.url: None}
        assert "had no version to give" in str(fleet.errors[server.url])
    assert not server.paused and "update_weights" not in server.calls


def test_a_refusal_by_the_servers_own_reader_costs_one_short_pause(url, vllm):
    server = vllm()
    refusal = "full-tensor refit must cover every engine parameter; missing=1"
    server.before["pause"] = lambda: vars(server.workers[0]).update(refusal=refusal)
    with training(url), VllmSync("m", server.url, url) as fleet:
        for _ in range(2):
            assert fleet.sync() == {server.url: None}
            assert isinstance(fleet.errors[server.url], LayoutError) and not server.paused
    assert server.calls.count("pause") == 1


def test_following_leaves_a_sleeping_server_alone(url, vllm):
    server = vllm()
    server.asleep = True
    with training(url), following(url, server.url) as fleet:
        until(lambda: server.calls.count("is_sleeping") > 3)
        assert not {"pause", "roll_call"} & set(server.calls)
        server.asleep = False
        until(lambda: fleet.steps[server.url] == 1)


@pytest.mark.parametrize("answer", ["refusal", "version without slots"])
def test_a_modelexpress_08_server_is_named(answer):
    def create(request, context):
        if answer == "refusal":
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a field is required")
        return pb.VersionReply(version=pb.Version(uid="v")).SerializeToString()

    def get_mesh(request, context):
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a field is required")

    methods = {"CreateWeightVersion": create, "GetTrainerMesh": get_mesh}
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(CONTROL.wire_name, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        refusal = pytest.raises(ConfigError, match=r"install the server of ModelExpress 0\.7\.0")
        with closing(Control(f"127.0.0.1:{port}", "m", pb.TRAINER, "test")) as control, refusal:
            control.create_version("v", "key", ["slot"])
    finally:
        server.stop(None)


def test_a_modelexpress_08_reader_is_led_to_the_release_that_it_needs():
    with ControlServer(port=0) as plane, training(plane.address) as label, grpc.insecure_channel(plane.address) as link:
        request = theirs.GetWeightVersionRequest(uid=f"m/{label.partition('@')[2]}/1").SerializeToString()
        reply = link.unary_unary(f"/{CONTROL.wire_name}/GetWeightVersion")(request)
        version = theirs.GetWeightVersionResponse.FromString(reply).version
        assert {field.field_number: field.data for field in UnknownFieldSet(version)} == {11: b"none", 14: 1}
        with pytest.raises(grpc.RpcError, match=r"pip install modelexpress==0\.7\.0"):
            link.unary_unary(f"/{CONTROL.wire_name}/GetTrainerMesh")(b"")
