apiVersion: modelkiln.dev/v1alpha1
kind: DeviceProfile
metadata:
  name: cortex-m7
spec:
  description: An Arm Cortex-M7 at 480 MHz, running TFLite Micro with CMSIS-NN
  sources:
    - "Ops: TFLite Micro's micro_mutable_op_resolver.h. Types and ranks: those that its kernels accept"
    - "Cortex-M7: two 16-bit multiply-accumulates a cycle. STM32H743: 480 MHz"
    - "Assumed cycles for a multiply-accumulate: 1.5 in int8 layers, 4 in depthwise ones, and 8 in float"
  runtime: Micro
  # Set memoryBytes to your board's RAM, and every Model is held to it.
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
        - {ops: [CONV_2D, FULLY_CONNECTED], types: [int8, int16], overhead: 4000, perOperation: 3.1, perOutput: 40}
        - {ops: [DEPTHWISE_CONV_2D], types: [int8, int16], overhead: 4000, perOperation: 8.3, perOutput: 40}
        - {ops: [SOFTMAX, LOG_SOFTMAX, LOGISTIC, TANH, EXP, LOG, SIN, COS], overhead: 2000, perOperation: 250}
        - {ops: [ADD, SUB, MUL, QUANTIZE], types: [int8, int16], overhead: 2000, perOperation: 50}
        - {ops: [RESHAPE], overhead: 1000}
        - {overhead: 2000, perOperation: 16.7, perByte: 1}
