"""--target verilog: a streaming datapath and its test bench, simulated by Verilator."""
