"""The functions of ``pyro_crl.plot``."""
