"""The tuned matrix kernels. Every pass of `Linear` and `Conv2d`, and a stack of matrix products, is one product:

    output[row, column] = the sum over depth of left[row, depth] * right[column, depth]

An operand's two axes, the *outer* one (rows or columns) and the depth, are tables made while planning, and an element
lies at the sum of its two entries' offsets. So the kernels know nothing of shapes, passes, strides or padding, and are
compiled only for each size of tile, precision and epilogue.

A block computes a square *tile* of the output, in *steps* of 16 depths. Each step passes through a *stage* in
shared memory; there are two, so that the next step loads while this one is multiplied. Memory moves in
*quads*, four adjacent floats. A product with few tiles is divided by depth among the *crews* of a block, and is *split*
among several blocks. A large one first *packs* its operands, so that its main loop only copies and multiplies.

While planning:

    ops          the ops in the registry, and what they decline
    passes       each pass, as products
    matrices     operands as tables
    tiling       the size of tile, the crews and the splits, or packing
    launch       a product, as launches

On the device:

    kernel       the loop over steps, which joins the next four
    staging      from global to shared memory
    inner        from shared memory to sums in registers, at each precision
    splits       adding up the sums of crews and blocks
    output       from sums to global memory: the bias and the epilogue
    column_sums  a bias's gradient, beside the weight's
    packing      copying an operand out
    packed       the product of such copies
    float64      the product in double precision
"""

from nnjit.backends.cuda.kernels.gemm import ops as ops
