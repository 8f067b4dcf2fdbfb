"""One panel of ratios for each section that was run."""

import matplotlib.pyplot as plt

TITLES = {
    "inference": "Inference, against the best of eager, Inductor, ONNX Runtime and OpenVINO",
    "onnx_files": "ONNX files, against ONNX Runtime",
    "training": "Training, against the better of eager and Inductor",
    "trainer": "The Trainer of transformers, against its eager loop",
    "llama_cpp": "Generation, against llama.cpp",
    "generation": "Encoder-decoder models, against their own generate",
    "start": "First result, against Inductor with a cold cache",
    "lowering": "Model to StableHLO text, against torch-mlir",
    "linalg": "Linalg on IREE, against torch-mlir's",
}


def save(results, path):
    shown = {section: ratios for section, ratios in results.items() if ratios}
    heights = [len(ratios) + 1 for ratios in shown.values()]
    size = (8, 0.25 * sum(heights) + 0.4 * len(shown) + 0.4)
    figure, panels = plt.subplots(len(shown), figsize=size, height_ratios=heights, squeeze=False, layout="constrained")
    for (panel,), (section, ratios) in zip(panels, shown.items(), strict=True):
        panel.bar_label(panel.barh(list(ratios), list(ratios.values())), fmt="%.2fx", padding=2, fontsize=8)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_title(TITLES[section], loc="left", fontsize=10)
        panel.margins(x=0.1)
        panel.invert_yaxis()
    figure.supxlabel("Times as fast")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
