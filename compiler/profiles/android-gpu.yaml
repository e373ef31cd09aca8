apiVersion: modelkiln.dev/v1alpha1
kind: DeviceProfile
metadata:
  name: android-gpu
spec:
  description: A phone with Cortex-A76 cores and a Mali-G76 MP10 GPU at 720 MHz, running LiteRT's GPU accelerator
  sources:
    - "Ops and limits: LiteRT's tflite/tools/versioning/gpu_compatibility.cc and ml_drift_delegate/tflite/model_builder.cc"
    - "Faults: found by comparing LiteRT's WebGPU accelerator with its CPU kernels, op by op"
    - "Mali-G76: 24 float32 multiply-accumulates a cycle in each core, so 173 G/s in ten cores at 720 MHz"
    - "Kirin 980: Cortex-A76 at 2.6 GHz, Mali-G76 MP10, and 64-bit LPDDR4X-4266 (34 GB/s)"
    - "Assumed: kernels reach half the peak and the bandwidth, a dispatch takes 10 us, and a transfer 200 us"
  processors:
    - name: cpu
      # An op takes overhead + max(compute, memory). All times are in nanoseconds.
      rates:
        - ops: &layers [CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED, BATCH_MATMUL]
          types: [int8, uint8, hybrid]
          overhead: 500
          perOperation: 0.016
          perOutput: 0.3
          perByte: 0.1
        - {ops: *layers, types: [float32], tileColumns: 8, overhead: 500, perOperation: 0.064, perByte: 0.1}
        - {ops: [DEPTHWISE_CONV_2D, MAX_POOL_2D, AVERAGE_POOL_2D], overhead: 500, perOperation: 0.19, perByte: 0.1}
        - {ops: [EXP, LOG, LOGISTIC, TANH, GELU, ELU, SOFTMAX, SIN, COS], overhead: 300, perOperation: 1, perByte: 0.1}
        - {ops: [RESHAPE], overhead: 100}
        - {overhead: 300, perOperation: 0.3, perByte: 0.1}
    - name: gpu
      greedy: true
      maxPartitions: 1
      staticShapes: true
      limits:
        - {of: rank, max: 4}
        - {of: dimension, min: 1}
      takes:
        - ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, BATCH_MATMUL]
          types: [float32, int8, uint8, hybrid]
          computedInputs: [0]
          limits: [{of: broadcastInputs, max: 0}]
        - {ops: [TRANSPOSE_CONV], types: [float32, int8, uint8], computedInputs: [0], limits: [{of: version, max: 3}]}
        - ops: [AVERAGE_POOL_2D, MAX_POOL_2D, RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR, DEPTH_TO_SPACE, SPACE_TO_DEPTH,
                SOFTMAX, MEAN, CUMSUM, SPLIT, SPLIT_V, UNPACK, QUANTIZE, DEQUANTIZE, RELU, RELU6, RELU_N1_TO_1,
                LEAKY_RELU, HARD_SWISH, ELU, GELU, LOGISTIC, TANH, EXP, LOG, SQRT, RSQRT, SQUARE, CEIL, FLOOR, ROUND]
          types: &reals [float32, int8, uint8]
          computedInputs: [0]
        - {ops: [PRELU], types: *reals, constantInputs: [1], limits: [{of: rank, min: 2}, {of: slopeAxes, max: 0}]}
        - ops: [ABS, NEG, SIGN, SIN, COS, SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, TILE]
          types: &numbers [float32, int8, uint8, int32]
        - {ops: [ADD, MUL], types: *numbers, limits: [{of: rank, min: 1}]}
        - ops: [SUB, DIV, FLOOR_DIV, FLOOR_MOD, MAXIMUM, MINIMUM, ATAN2]
          types: *numbers
          limits: &distinct [{of: repeatedInputs, max: 0}, {of: rank, min: 1}]
        - {ops: [POW, SQUARED_DIFFERENCE], types: *reals, limits: *distinct}
        - ops: [EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT]
          types: &all [float32, int8, uint8, int32, bool]
          limits: *distinct
        - {ops: [RESHAPE, TRANSPOSE, CONCATENATION, PACK, REVERSE_V2, CAST, REDUCE_ALL, REDUCE_ANY], types: *all}
        - ops: [SLICE, STRIDED_SLICE, PAD, PADV2, MIRROR_PAD]
          types: *all
          constantInputs: [1, 2]
          limits: [{of: rank, min: 3}, {of: reversedAxes, max: 0}, {of: symmetricAxes, max: 0}]
        - {ops: [GATHER], types: *all, limits: [{of: indexRank, min: 1, max: 1}, {of: batchDims, max: 0}]}
        - {ops: [SELECT_V2], types: *all, limits: [{of: rank, min: 3}, {of: broadcastInputs, max: 0}]}
        - {ops: [ARG_MAX, TOPK_V2], types: [float32, int32]}
      rewrites: [splitToSlices, expandSquaredDifference, fullyConnectedToConv, expandClamp, expandLogSoftmax,
                 gatherToSlices, flattenGather, broadcastToTile, broadcastOperands, expandPrelu,
                 swapMatmulOperands, fitRank, unfuseActivation]
      faults: [cumSum, topK, negativeBase, steepLeakyRelu, vectorSoftmax, argMaxOfChannels, integerPad, padOutsideImage,
               padBeforeWindow, repeatedFactor, integerVector, batchedConstant]
      transfer: {overhead: 200000, perByte: 0.2}
      rates:
        - {ops: *layers, overhead: 10000, perOperation: 0.0116, perByte: 0.06}
        - {overhead: 10000, perOperation: 0.03, perByte: 0.06}
