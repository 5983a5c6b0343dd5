"""The interactive console for JupyterLab."""
