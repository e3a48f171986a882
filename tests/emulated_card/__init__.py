"""A GPU for machines that have none: Triton's real compiler and launcher, over an interpreter of their PTX.

`device.emulated_device` opens it for litesplit, and `driver.select_card` for any Triton kernel.
"""
