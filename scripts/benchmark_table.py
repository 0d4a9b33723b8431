"""Format the JSON lines of `convformer bench` as the table in docs/performance.md.

convformer bench experiment=table1 dataset=acdc | python scripts/benchmark_table.py
"""

import json
import sys

from convformer.reporting.results.variant import ModelVariant
from convformer.reporting.tables.rendering import format_markdown
from convformer.reporting.tables.table import Number, Table

results = [json.loads(line) for line in sys.stdin if line.startswith("{")]
rows = [
    {
        "Model": ModelVariant(result["backbone"], result["fix"]).label,
        "Step s": Number(result["train_step_s"], format_spec=".3g"),
        "Inference s": Number(result["infer_step_s"], format_spec=".3g"),
        "Memory GB": Number(result["peak_memory_gb"], format_spec=".1f"),
        "Parameters": Number(result["parameters"], format_spec=","),
        "GFLOPs": Number(result["flops"] / 1e9, format_spec=".1f"),
    }
    for result in results
]
print(format_markdown([Table(f"{results[0]['scale']} scale", results[0]["device"], rows)]))
