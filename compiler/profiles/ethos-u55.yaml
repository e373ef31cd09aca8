apiVersion: modelkiln.dev/v1alpha1
kind: DeviceProfile
metadata:
  name: ethos-u55
spec:
  description: An Arm Ethos-U55 with 128 MACs at 500 MHz beside a Cortex-M55, with weights in flash
  sources:
    - "The NPU's ops and limits: vela --supported-ops-report, release 5.2"
    - "Vela's Ethos_U55_High_End_Embedded system: 500 MHz, SRAM at 4 GB/s, and flash at 0.5 GB/s"
    - "The CPU's ops: TFLite Micro's micro_mutable_op_resolver.h. Types and ranks: those that its kernels accept"
    - "Assumed: the CPU does two int8 multiply-accumulates a cycle, and starting the NPU takes 10 us"
    - "Assumed, as Vela estimates for MLPerf Tiny: the NPU reaches 60% of its peak, and weights compress to 75%"
  runtime: Vela
  processors:
    - name: cpu
      staticShapes: true
      takes:
        - ops: [CONV_2D, DEPTHWISE_CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED, AVERAGE_POOL_2D, MAX_POOL_2D, SOFTMAX,
                ABS, RSQRT, TANH, LOGISTIC, RELU, RELU6, LEAKY_RELU, SUM, MEAN, RESIZE_NEAREST_NEIGHBOR, QUANTIZE,
                DEQUANTIZE, SVDF, UNIDIRECTIONAL_SEQUENCE_LSTM]
          types: [float32, int8, int16]
        - {ops: [QUANTIZE, DEQUANTIZE], types: [float32, int8, uint8, int32]}
        - {ops: [BATCH_MATMUL, TRANSPOSE], types: [float32, int8, int16], limits: [{of: rank, max: 5}]}
        - ops: [ELU, HARD_SWISH, LOG_SOFTMAX, L2_NORMALIZATION, REDUCE_MAX, REDUCE_MIN, CUMSUM, MIRROR_PAD, ADD_N,
                RESIZE_BILINEAR, SPACE_TO_DEPTH, DEPTH_TO_SPACE, SPACE_TO_BATCH_ND, BATCH_TO_SPACE_ND]
          types: [float32, int8]
        - {ops: [PRELU], types: [float32, int8], limits: [{of: rank, max: 4}]}
        - ops: [NEG, FLOOR, CEIL, ROUND, EXP, LOG, SQRT, SQUARE, SIN, COS, FLOOR_DIV, FLOOR_MOD, L2_POOL_2D]
          types: [float32]
        - ops: [ADD, SUB, MUL, SQUARED_DIFFERENCE, SPLIT, SPLIT_V, DYNAMIC_UPDATE_SLICE]
          types: [float32, int8, int16, int32]
          limits: [{of: rank, max: 6}]
        - {ops: [DIV, EMBEDDING_LOOKUP, FILL], types: [float32, int8, int32]}
        - {ops: [ARG_MAX, ARG_MIN, GATHER, GATHER_ND], types: [float32, int8, int32], dataTypes: [float32, int8]}
        - {ops: [MAXIMUM, MINIMUM, PACK, UNPACK], types: [float32, int8, int16, int32, int64]}
        - ops: [EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL]
          types: [float32, int8, int32, int64, bool]
        - {ops: [SELECT_V2], types: [float32, int8, int16, bool]}
        - {ops: [CAST], types: [float32, int8, int16, int32, bool]}
        - ops: [SLICE, STRIDED_SLICE, PAD, PADV2]
          types: [float32, int8, int16, int32, bool]
          limits: [{of: rank, max: 4}]
        - {ops: [CONCATENATION], limits: [{of: rank, max: 6}, {of: inputs, max: 10}]}
        - {ops: [BROADCAST_TO, REVERSE_V2], limits: [{of: rank, max: 5}]}
        - ops: [RESHAPE, SQUEEZE, EXPAND_DIMS, SHAPE, ZEROS_LIKE, BROADCAST_ARGS, LOGICAL_AND, LOGICAL_OR, LOGICAL_NOT,
                REDUCE_ALL, IF, WHILE, READ_VARIABLE, ASSIGN_VARIABLE, CUSTOM]
      rewrites: [expandClamp, expandGelu, expandPower, expandSelect, tileToConcat, splitConcat, fitRank]
      # An op takes overhead + max(compute, memory). All times are in nanoseconds.
      rates:
        - {ops: [CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED], types: [int8, int16], overhead: 4000, perOperation: 1}
        - {ops: [SOFTMAX, LOG_SOFTMAX, LOGISTIC, TANH, EXP, LOG, SIN, COS], overhead: 2000, perOperation: 250}
        - {ops: [RESHAPE], overhead: 1000}
        - {overhead: 2000, perOperation: 16, perByte: 1}
    - name: npu
      greedy: true
      staticShapes: true
      takes:
        - ops: [CONV_2D, MAX_POOL_2D]
          types: &quantized [int8, uint8, int16]
          limits: [{of: stride, max: 3}]
        - {ops: [CONV_2D, MAX_POOL_2D], types: *quantized, limits: [{of: dilation, max: 1}, {of: padding, max: 0}]}
        - {ops: [DEPTHWISE_CONV_2D], types: *quantized, limits: [{of: stride, max: 3}]}
        - {ops: [AVERAGE_POOL_2D], types: *quantized, limits: [{of: padding, max: 0}, {of: kernelArea, max: 65536}]}
        - {ops: [AVERAGE_POOL_2D], types: *quantized, limits: [{of: kernelSide, max: 8}, {of: stride, max: 3}]}
        - {ops: [TRANSPOSE_CONV], types: *quantized, limits: [{of: stride, max: 2}]}
        - {ops: [RESIZE_BILINEAR, RESIZE_NEAREST_NEIGHBOR], types: *quantized, limits: [{of: scale, oneOf: [1, 2, 4, 8]}]}
        - {ops: [MEAN], types: *quantized, limits: [{of: batch, max: 1}]}
        - {ops: [ARG_MAX], types: [int8, uint8, int32, int64], limits: [{of: channels, max: 127}, {of: axisFromEnd, max: 0}]}
        - {ops: [SLICE, STRIDED_SLICE], types: *quantized, constantInputs: [1], limits: [{of: reversedAxes, max: 0}]}
        - {ops: [BATCH_MATMUL, ELU, GELU], types: [int8]}
        - ops: [FULLY_CONNECTED, ADD, SUB, MUL, MAXIMUM, MINIMUM, SQUARED_DIFFERENCE, ABS, NEG, EXP, LOG, RSQRT, SOFTMAX,
                LOGISTIC, TANH, HARD_SWISH, LEAKY_RELU, PRELU, RELU, RELU6, RELU_0_TO_1, RELU_N1_TO_1, QUANTIZE, SUM,
                REDUCE_MAX, REDUCE_MIN, RESHAPE, SQUEEZE, EXPAND_DIMS, TRANSPOSE, CONCATENATION, PACK, UNPACK, SPLIT,
                SPLIT_V, TILE, PAD, PADV2, MIRROR_PAD, REVERSE_V2, UNIDIRECTIONAL_SEQUENCE_LSTM]
          types: *quantized
      transfer: {overhead: 5000, perByte: 0}
      rates:
        - {ops: [FULLY_CONNECTED], kernel: vector, overhead: 1000, perWeight: 1.5}
        - ops: [CONV_2D, TRANSPOSE_CONV, FULLY_CONNECTED, BATCH_MATMUL]
          tileRows: 2
          tileColumns: 8
          overhead: 1000
          perOperation: 0.026
          perByte: 0.25
        - {ops: [DEPTHWISE_CONV_2D], tileColumns: 8, overhead: 1000, perOperation: 0.21, perByte: 0.25}
        - {ops: [SOFTMAX], overhead: 10000, perOperation: 30}
        - {ops: [RESHAPE]}
        - {overhead: 1000, perOperation: 0.25, perByte: 0.25}
