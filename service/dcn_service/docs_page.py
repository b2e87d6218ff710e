"""`GET /docs`: this model's features and a request to try. It loads nothing from any other host."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from dcn.features import Feature
from dcn_service.models import Loaded

_SCRIPT = """
const [request, reply] = ["request", "reply"].map(id => document.getElementById(id));
for (const button of document.querySelectorAll("button")) button.onclick = async () => {
  try {
    const response = await fetch(button.value, {method: "POST", body: request.value});
    reply.textContent = response.status + "\\n" + JSON.stringify(await response.json(), null, 2);
  } catch (error) { reply.textContent = error; }
};
"""
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; padding: .25rem 1rem .25rem 0; border-bottom: 1px solid #8884; }
textarea, pre, td:first-child { font: 13px/1.4 ui-monospace, monospace; overflow-wrap: anywhere; }
textarea { width: 100%; box-sizing: border-box; }
button { padding: .4rem 1rem; }
"""
_DIGEST = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()

HEADERS = {
    "content-security-policy": (
        f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_DIGEST}'; connect-src 'self'"
    )
}


def page_of(loaded: Loaded, paths: dict[str, Any]) -> str:
    manifest, title = loaded.predictor.manifest, escape(f"{loaded.name}, version {loaded.version}")
    features = [
        (it.name, it.kind, "context" if it.context else "candidate", _known(it)) for it in manifest.features
    ]
    routes = [
        (f"{method.upper()} {path}", operation.get("description") or operation["summary"])
        for path, operations in paths.items()
        for method, operation in operations.items()
    ]
    unused = escape(", ".join(sorted(loaded.accepted)) or "none")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>Send raw features to <code>POST /predict</code>, and get a prediction of
<b>{escape(manifest.label.name)}</b> for each candidate.</p>
<h2>Try it</h2>
<textarea id="request" rows="16" spellcheck="false" aria-label="Request">
{escape(json.dumps(manifest.example, indent=2, ensure_ascii=False))}</textarea>
<p><button value="predict">Predict</button> <button value="debug/encoding">Show the encoding</button></p>
<pre id="reply"></pre>
<h2>Features</h2>
<p>Any feature may be left out, and any may go in the context. Accepted and unused: {unused}.</p>
{_table(("Name", "Kind", "Usually in", "In training"), features)}
<h2>Routes</h2>
<p>In full: <a href="openapi.json">openapi.json</a>.</p>
{_table(("Route", "Does"), routes)}
<script>{_SCRIPT}</script>
"""


def _known(feature: Feature) -> str:
    if feature.scaling:
        return f"{feature.scaling.low:g} to {feature.scaling.high:g}"
    return f"{feature.size:,} values" if feature.has_vocabulary else ""


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>{line(head, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"
