"""The measurements of `runtime.bench`. Each benchmark returns table rows, which map column names to values."""
