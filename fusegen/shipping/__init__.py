"""`fusegen.save` and `fusegen.load`. Only `saving.py` and `exported.py` may import the compiler."""
