"""The model view, against transformers."""

import pytest
import torch
from jobs import compute_kl, edit_weights, load_original
from page_layout import check_fits_phone

import menobit
from menobit.infra.progress import ignore_progress
from menobit.report.workbench.layers import METHODS, LayerAnalyzer, LayerConfig


@pytest.mark.parametrize(
    ("family", "layer"), [("gpt2", "transformer.h.1.mlp.c_fc"), ("gemma3", "lm_head")]
)
def test_layer_error_and_kl_match_transformers(tiny_model, family, layer):
    analyzer, model = LayerAnalyzer(tiny_model(family)), load_original(tiny_model(family))
    config = LayerConfig(layer, "int3-g16", "int8")
    analyzer.evaluate_model(config, ignore_progress)

    module, ids, errors = model.get_submodule(layer), torch.cat(analyzer._batches[-4:]), []
    weights = module.weight.T if family == "gpt2" else module.weight
    dequantized = menobit.quantize_tensor(weights, "int3-g16").dequantize()

    def replace_output(_, inputs, outputs):
        quantized = menobit.quantize_activations(inputs[0], "int8") @ dequantized.T
        reference = inputs[0] @ weights.T
        errors.append(float((quantized - reference).norm() / reference.norm()))
        return outputs - reference + quantized

    expected = model(ids).logits
    module.register_forward_hook(replace_output)
    kl, _ = analyzer.model_metrics[config]
    assert kl == pytest.approx(compute_kl(expected, model(ids).logits), rel=0.01)
    assert analyzer.evaluate_layer(config).output_error == pytest.approx(errors[0], rel=0.02)


def test_model_view_measures_a_layer_in_the_browser(page, serve_model, mutable_model):
    with edit_weights(mutable_model) as weights:
        weights["model.layers.1.input_layernorm.weight"][7] = 60
    model = mutable_model.rename(mutable_model.with_name("<i>model"))
    with serve_model(model) as url:
        page.goto(f"{url}/model#layer=model.layers.1.self_attn.v_proj&group=32")
        page.wait_for_selector("body[data-state=ready]")
        assert page.text_content("header p").endswith("<i>model")
        assert "The largest: channel 7 at" in page.text_content("#outliers")
        cells = page.locator("#methods td:nth-child(2)").all_text_contents()
        errors = dict(zip(METHODS, (float(cell.rstrip("%")) for cell in cells), strict=True))
        assert max(errors["AWQ"], errors["SmoothQuant"]) < errors["Round-to-nearest"] / 2
        assert len(set(errors.values())) == len(METHODS)

        for row in (1, 4):
            page.press(f"#kl-{row} button", "Enter")
            page.wait_for_selector(f"body[data-state=ready] #kl-{row}:focus")
        assert 0 < float(page.text_content("#kl-4")) < float(page.text_content("#kl-1"))

        # Both clicks are in one task, so the first measurement cannot have ended.
        page.evaluate("""() => {
            const status = document.querySelector("#status span");
            window.stages = new Set();
            new MutationObserver(() => stages.add(status.textContent))
                .observe(status, { childList: true });
        }""")
        labels = page.eval_on_selector_all(
            "#kl-2 button, #kl-3 button",
            "buttons => buttons.map(button => (button.click(), button.textContent))",
        )
        assert labels == ["Measuring", "Queued"]
        page.wait_for_selector("body[data-state=ready]")
        assert all(float(page.text_content(f"#kl-{row}")) > 0 for row in (2, 3))
        stages = {"Measuring the KL: Clipping", "Measuring the KL: SmoothQuant"}
        assert stages <= set(page.evaluate("[...stages]"))
        ticks = [*map(float, page.locator("#channels .ytick").all_text_contents())]
        assert page.evaluate("channels.layout.yaxis.type") == "log"
        assert len(ticks) > 3 and ticks == sorted(set(ticks))
        check_fits_phone(page)

        page.check("[name=bits][value='3']")
        page.wait_for_selector("body[data-state=ready] #kl-1 button")  # the old KL is cleared

        page.click("text=Open it in the vector view")
        page.wait_for_selector("#summary:has-text('64×3 codes')")
        page.click("nav >> text=Model")
        page.wait_for_selector("#summary:has-text('layers.1.self_attn.v_proj'):has-text('int3')")
        page.goto(f"{url}/model#layer=config.json&bits=1&group=1")
        page.wait_for_selector("label:has([name=layer]) + .warning:has-text('layer=config.json')")
        page.wait_for_selector("#summary:has-text('decodes to zero'):has-text('larger than')")
        page.fill("[name=group]", "128")
        page.wait_for_selector("#grouping:has-text('A row has only 64 weights')")
        page.wait_for_selector("body[data-state=ready]")
        assert page.locator("#channels .ytick").count() > 2  # its values span less than a decade
        page.goto("about:blank")
