"""The CPU twin of every op. Importing this package registers them, and compiles nothing."""

from nnjit.backends.cpu.kernels import conv as conv
from nnjit.backends.cpu.kernels import copy as copy
from nnjit.backends.cpu.kernels import dense as dense
from nnjit.backends.cpu.kernels import depthwise as depthwise
from nnjit.backends.cpu.kernels import elementwise as elementwise
from nnjit.backends.cpu.kernels import feed as feed
from nnjit.backends.cpu.kernels import few_rows as few_rows
from nnjit.backends.cpu.kernels import index as index
from nnjit.backends.cpu.kernels import layer_norm as layer_norm
from nnjit.backends.cpu.kernels import matmul as matmul
from nnjit.backends.cpu.kernels import norm as norm
from nnjit.backends.cpu.kernels import pool as pool
from nnjit.backends.cpu.kernels import probability as probability
from nnjit.backends.cpu.kernels import random as random
from nnjit.backends.cpu.kernels import reduce as reduce
from nnjit.backends.cpu.kernels import slices as slices
from nnjit.backends.cpu.kernels import sparse as sparse
from nnjit.backends.cpu.kernels import winograd as winograd
