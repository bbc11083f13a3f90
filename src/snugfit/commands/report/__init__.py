"""The HTML reports of `finetune`, `eval` and `plan`."""
