import inspect
import sys
from types import ModuleType

import torch
import transformers
from transformers.utils import output_capturing

from tests.helpers.processes import run_in_new_process
from tests.helpers.tiny import prompt, tiny_model

OPTIONS = {"max_new_tokens": 3, "output_attentions": True, "output_hidden_states": True}


def attributes():
    """The functions, classes and descriptors of every loaded module and class of torch and Transformers."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("torch", "transformers") and isinstance(module, ModuleType):
            for name, value in list(vars(module).items()):
                found[module_name, name] = value
                if issubclass(type(value), type) and getattr(value, "__module__", None) == module_name:
                    found |= {(module_name, name, key): member for key, member in vars(value).items()}
    return {key: value for key, value in found.items() if callable(value) or hasattr(type(value), "__get__")}


def settings():
    configs = (torch._dynamo.config, torch._inductor.config, torch._functorch.config, torch.fx.experimental._config)
    flags = (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_float32_matmul_precision())
    return flags, [config.get_config_copy() for config in configs]


def use_and_compare_attributes():
    # torch rebinds some of its own names on a first compile, so stock does everything once before the baseline.
    stock = tiny_model(attention="eager")
    config = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    config._compile_all_devices = True
    stock.generate(**prompt(7), **OPTIONS, cache_implementation="static", compile_config=config)
    before, settings_before = attributes(), settings()
    assert len(before) > 10000 and not any(name.startswith("hf_capture.") for name in sys.modules)

    from hf_capture import CaptureModel

    model = CaptureModel.wrap(tiny_model())
    assert model(**prompt(7), output_attentions=True).attentions
    model.generate(**prompt(7), **OPTIONS, compile_config=transformers.CompileConfig(backend="aot_eager"))

    after = attributes()
    assert [key for key in before if after.get(key) is not before[key]] == []
    assert [key for key, value in after.items() if str(getattr(value, "__module__", "")).startswith("hf_capture")] == []
    assert settings() == settings_before
    for module in model.modules():
        assert not [
            name for name, value in vars(module).items() if inspect.isroutine(value) and hasattr(type(module), name)
        ]


def test_no_attribute_of_torch_or_transformers_changes():
    run_in_new_process(use_and_compare_attributes)


def stock_capture_calls(call):
    called = set()

    def note(frame, event, argument):
        if frame.f_code.co_filename == output_capturing.__file__:
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return called


def test_stocks_collector_takes_no_part(llama):
    assert stock_capture_calls(lambda: llama.reference(prompt(7)))
    assert not stock_capture_calls(lambda: llama.generate(prompt(7), disable_compile=True))


def test_a_stock_model_that_shares_the_config_is_unaffected(llama):
    stock = transformers.LlamaForCausalLM(llama.ours.config).eval()
    stock.load_state_dict(llama.ours.state_dict())
    llama.check_generate(prompt(7))
    assert stock.config._attn_implementation == "sdpa"
    assert torch.equal(stock(**prompt(9, 4)).logits, tiny_model()(**prompt(9, 4)).logits)
