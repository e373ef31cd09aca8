//! The types and ranks for which the runtime has a kernel, as found by running each builtin in 2.14 and in LiteRT 2.

use crate::{
    ir::{Binary, DType, Graph, Interpolation, Node, Op, OpaqueCode, PadMode, Reduce, Unary},
    request::RuntimeVersion,
    tflite::{Builtin, builtin_of, oldest_runtime, padding_of},
};

/// Element-wise kernels broadcast over this many axes.
pub(super) const BROADCAST_RANK: usize = 4;

/// Slices, pads, transposes and matrix products take this many axes.
pub(super) const MAX_RANK: usize = 5;

/// This runtime, or the newest, runs the node as it is.
pub(crate) fn has_kernel(graph: &Graph, node: &Node, runtime: Option<RuntimeVersion>) -> bool {
    let is_old_enough =
        runtime.is_none_or(|runtime| oldest_runtime(graph, node).is_some_and(|needed| needed <= runtime));
    match &node.op {
        Op::Constant(_) => true,
        Op::Opaque(opaque) => matches!(opaque.code, OpaqueCode::Custom(_)) || is_old_enough,
        _ => {
            builtin_of(graph, node).is_some() && takes_types(graph, node) && takes_shapes(graph, node) && is_old_enough
        }
    }
}

fn takes_shapes(graph: &Graph, node: &Node) -> bool {
    let rank = || graph.rank(node.outputs[0]);
    match &node.op {
        Op::TransposeConv { .. } if !graph.shape(node.outputs[0]).is_fixed() => false,
        Op::Pool { window, .. } if window.dilations != [1, 1] => false,
        Op::Conv { .. } | Op::DepthwiseConv { .. } | Op::TransposeConv { .. } | Op::Conv3d { .. } | Op::Pool { .. } => {
            padding_of(graph, node).is_some()
        }
        Op::Resize { mode: Interpolation::Bilinear, align_corners, half_pixel, .. } => !(*align_corners && *half_pixel),
        Op::Binary(..) | Op::Compare(_) | Op::Select => rank() <= BROADCAST_RANK || !broadcasts(graph, node),
        Op::Slice(_) | Op::DynamicSlice(_) | Op::Pad { mode: PadMode::Constant, .. } | Op::MatMul { .. } => {
            rank() <= MAX_RANK
        }
        Op::Transpose(_) => rank() <= MAX_RANK + 1,
        Op::Broadcast(_) | Op::Reverse { .. } | Op::DynamicUpdateSlice => rank() <= 8,
        Op::SpaceToBatch { block, .. } | Op::BatchToSpace { block, .. } => {
            block.len() <= 2 && block.len() + 2 == rank()
        }
        _ => true,
    }
}

pub(super) fn broadcasts(graph: &Graph, node: &Node) -> bool {
    node.inputs.iter().any(|&input| graph.shape(input) != graph.shape(node.outputs[0]))
}

/// The operand whose type chooses the kernel.
pub(super) fn data_operand(op: &Op) -> usize {
    usize::from(matches!(op, Op::Select | Op::OneHot { .. } | Op::ScatterNd(_)))
}

pub(super) fn takes_types(graph: &Graph, node: &Node) -> bool {
    let Some(&data) = node.inputs.get(data_operand(&node.op)) else { return true };
    let dtype = graph.dtype(data);
    match &node.op {
        Op::If { .. } | Op::While { .. } | Op::WriteVariable(_) | Op::Shape | Op::Reshape(_) | Op::Dequantize => true,
        Op::Quantize => dtype != DType::F16,
        Op::Cast(to) => ![dtype, *to].contains(&DType::I4),
        op if graph.ty(data).quant().is_some() => takes_quantized(graph, node, op, dtype),
        // Float activations and integer weights.
        Op::Conv { .. } | Op::DepthwiseConv { .. } | Op::FullyConnected { .. } | Op::MatMul { .. }
            if graph.is_quantized(node) =>
        {
            dtype == DType::F32
        }
        _ if graph.is_quantized(node) => false,
        op => takes_plain(op, dtype),
    }
}

fn takes_plain(op: &Op, dtype: DType) -> bool {
    use {Binary::*, DType::*};
    let others: &[DType] = match op {
        Op::Unary(Unary::Not) | Op::Binary(And | Or, _) | Op::NonZero => &[Bool],
        Op::Reduce { kind: Reduce::Any | Reduce::All, .. } => &[Bool],
        Op::Unary(Unary::Abs | Unary::Sign) | Op::ArgReduce { .. } => &[I32],
        Op::Binary(Div | FloorDiv | Pow | SquaredDifference | Xor | ShiftRight, _) => &[I32],
        Op::Binary(Add | Sub | Mul | Min | Max | FloorMod, _) | Op::Unary(Unary::Neg) | Op::Compare(_) => &[I32, I64],
        Op::Reduce { .. } | Op::CumSum { .. } | Op::Range | Op::ScatterNd(_) | Op::OneHot { .. } => &[I32, I64],
        Op::Pad { .. } | Op::DynamicUpdateSlice | Op::SpaceToBatch { .. } | Op::BatchToSpace { .. } => &[I32, I64],
        Op::TopK { .. } | Op::GatherNd | Op::DepthToSpace { .. } | Op::SpaceToDepth { .. } => &[I32, I64, I8, U8],
        Op::Split { .. } => &[I32, I8, U8, I16],
        Op::Tile(_) => &[I32, I64, I8, U8, Bool],
        Op::Resize { mode: Interpolation::Nearest, .. } => &[I8, U8, I16],
        Op::Select | Op::Concat { .. } => &[I32, I64, I8, U8, I16, Bool],
        op if op.only_moves_data() => &[I32, I64, I8, U8, I16, Bool],
        _ => &[],
    };
    dtype == F32 || others.contains(&dtype)
}

fn takes_quantized(graph: &Graph, node: &Node, op: &Op, dtype: DType) -> bool {
    use {Builtin as B, DType::*};
    let Some(builtin) = builtin_of(graph, node) else { return false };
    let dtypes: &[DType] = match builtin {
        B::Abs | B::Exp | B::Log | B::Sqrt | B::Rsqrt | B::BatchMatmul | B::ReduceProd => &[I8, I16],
        B::Elu | B::SquaredDifference | B::DynamicUpdateSlice => &[I8],
        B::ReluN1To1 | B::Relu0To1 | B::HardSwish | B::Gelu | B::LogSoftmax | B::Prelu | B::ArgMax | B::ArgMin => {
            &[I8, U8]
        }
        B::NotEqual | B::LessEqual | B::Greater | B::Tile | B::DepthToSpace | B::SpaceToDepth => &[I8, U8],
        B::Relu | B::Relu6 | B::LeakyRelu | B::Tanh | B::Logistic | B::Softmax => &[I8, U8, I16],
        B::Add | B::Sub | B::Mul | B::Minimum | B::Maximum | B::Equal | B::Less | B::GreaterEqual => &[I8, U8, I16],
        B::Conv2d | B::DepthwiseConv2d | B::TransposeConv | B::FullyConnected => &[I8, U8, I16],
        B::MaxPool2d | B::AveragePool2d | B::ResizeBilinear | B::ResizeNearestNeighbor => &[I8, U8, I16],
        B::Sum | B::Mean | B::ReduceMax | B::ReduceMin | B::TopkV2 | B::SelectV2 | B::Concatenation => &[I8, U8, I16],
        B::Pad | B::Padv2 | B::SpaceToBatchNd | B::BatchToSpaceNd => &[I8, U8, I16],
        B::Gather => &[I4, I8, U8, I16],
        _ if op.only_moves_data() => &[I8, U8, I16],
        _ => &[],
    };
    dtypes.contains(&dtype)
}
