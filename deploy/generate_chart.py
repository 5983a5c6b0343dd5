"""Writes the chart's rights and policies from those of `gpuwb install`. `make docs` runs it."""

from pathlib import Path

import yaml

from gpuwb.cluster.install.resources import manifests

TEMPLATE = Path(__file__).parent / "chart" / "templates" / "install.yaml"
_OURS, _EXPORTERS = "the-release-namespace", "an-exporter-namespace"


def _as_template(objects):
    for item in objects:
        # Helm sets its own, and `gpuwb uninstall` then leaves these to it.
        del item["metadata"]["labels"]
    text = yaml.safe_dump_all(objects, sort_keys=False, width=1000, explicit_start=True)
    # A namespace's name may read as a number.
    for name, value in ((_OURS, "$.Release.Namespace"), (_EXPORTERS, ".")):
        text = text.replace(f": {name}\n", f": {{{{ quote {value} }}}}\n")
    return text.replace(_OURS, "{{ $.Release.Namespace }}")


def template():
    _, *common = manifests(_OURS)
    of_exporters = manifests(_OURS, [_EXPORTERS])[1 + len(common) :]
    return (
        "{{/* Written by deploy/generate_chart.py. Do not edit. */}}\n"
        + _as_template(common)
        + "{{- range uniq .Values.exporterNamespaces }}\n"
        + _as_template(of_exporters)
        + "{{- end }}\n"
    )


if __name__ == "__main__":
    TEMPLATE.write_text(template())
