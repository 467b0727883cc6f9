import json

import pytest

from export.tensorrt.precision_check import check_precision
from runtime.common.errors import UserError

UNTYPED_INPUTS = [{"Name": "named/int8/fp16", "Format/Datatype": "N/A due to dynamic shapes"}]


def create_inspector_report(layer):
    return json.dumps({"Layers": [{"LayerType": "CaskConvolution"} | layer, {"LayerType": "Reformat"}]})


@pytest.mark.parametrize(
    ("layer", "precision"),
    [
        ({"Inputs": [{"Format/Datatype": "Thirty-two wide channel vectorized row major Int8 format"}]}, "int8"),
        ({"Inputs": [{"Format/Datatype": "Channel major FP16 format where channel % 8 == 0"}]}, "fp16"),
        ({"Inputs": [{"Datatype": "Half", "Format": "NHWC8"}], "LayerType": "correlation"}, "fp16"),
        ({"Inputs": UNTYPED_INPUTS, "Weights": {"Type": "Float", "Count": 9408}}, "fp32"),
        ({"Inputs": UNTYPED_INPUTS, "Weights": {"Type": "Int8"}, "Bias": {"Type": "Float"}}, "int8"),
        ({"Inputs": UNTYPED_INPUTS, "TacticName": "sm80_xmma_fprop_implicit_gemm_interleaved_i8f32_i8i32_f32"}, "int8"),
    ],
)
def test_precision_is_detected_from_inspector_report(layer, precision):
    check_precision(create_inspector_report(layer), precision)
    for other_precision in {"fp32", "fp16", "int8"} - {precision}:
        with pytest.raises(UserError, match="only 0 of 1"):
            check_precision(create_inspector_report(layer), other_precision)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("datatype", ["UInt8", "Row major linear FP32"])
def test_fused_layer_input_type_is_ignored(caplog, precision, datatype):
    fused_layer = {"LayerType": "Myelin", "Inputs": [{"Format/Datatype": datatype}], "TacticName": "__myl_Cast_0x3f16a"}
    check_precision(create_inspector_report(fused_layer), precision)
    assert "could not be checked" in caplog.text


def test_uint8_input_convolution_is_classified_by_weight_type():
    stem_report = create_inspector_report({"Inputs": [{"Format/Datatype": "UInt8"}], "Weights": {"Type": "Half"}})
    check_precision(stem_report, "fp16")
    with pytest.raises(UserError, match="only 0 of 1"):
        check_precision(stem_report, "int8")


def test_check_is_skipped_if_most_convolutions_are_hidden(caplog):
    check_precision(create_inspector_report({"Weights": {"Type": "Half"}}), "int8", convolutions_in_graph=25)
    assert "1 of 25" in caplog.text


def test_report_without_types_logs_warning(caplog):
    check_precision(create_inspector_report({"Inputs": UNTYPED_INPUTS}), "int8")
    assert "could not be checked" in caplog.text
