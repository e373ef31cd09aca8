//! Gives a device's kernels better shapes. Each rewrite does more arithmetic or moves more data than the original, so
//! it applies only where the device's cost model says that it pays.

use super::{fold::fold_constants, layer::Layer, matching::require};
use crate::{
    Device, Result, device,
    ir::{Builder, Dim, Graph, Module, Node, Op, Rewrite, Signature, Tensor, Value, Window, replace},
    legalize::legalize,
};

/// The model's error is about this large, so a smaller gain may be none.
const WORTHWHILE: f64 = 0.92;
/// Matrix kernels make up to this many output channels at once.
const WIDEST_TILE: usize = 32;

#[derive(Clone, Copy)]
enum Form {
    Original,
    /// A convolution with few channels makes this many neighbouring pixels at once, as more channels.
    Pixels(usize),
    /// A transposed convolution whose taps don't overlap is a 1×1 convolution and a depth-to-space.
    Pointwise,
}

pub(super) fn tune(module: Module, device: &Device) -> Result<Module> {
    module.rewrite(|b, node| choose(b, node, device))?.map_all_graphs(fold_constants)
}

fn choose(b: &mut Builder, node: &Node, device: &Device) -> Rewrite {
    require!(let Some(layer) = Layer::of(b, node).filter(|layer| b.shape(layer.x)[1..].iter().all(|dim| dim.fixed().is_some())));
    let forms = forms(b, &layer);
    require!(!forms.is_empty() && layer.own_weights(b).is_some() && layer.bias_values(b).is_some());
    let costs = forms.into_iter().filter_map(|form| Some((form, cost(b, node, form, device).ok()?)));
    require!(let Some((form, least)) = costs.min_by(|a, b| a.1.total_cmp(&b.1)));
    require!(cost(b, node, Form::Original, device).is_ok_and(|original| least < WORTHWHILE * original));
    replace(build(b, layer, form)?)
}

fn forms(graph: &Graph, layer: &Layer) -> Vec<Form> {
    let kernel = graph.shape(layer.weights).nominal();
    match layer.op {
        Op::Conv { window, groups: 1, .. } if window.dilations[1] == 1 => {
            let fits = |&pixels: &usize| kernel[0] * pixels <= WIDEST_TILE && window.strides[1] <= kernel[2];
            [2, 4, 8, 16].into_iter().filter(fits).map(Form::Pixels).collect()
        }
        Op::TransposeConv { strides: [side, other], offset: [0, 0], size, .. }
            if side > 1 && [other, kernel[1], kernel[2]] == [side; 3] =>
        {
            let image = graph.shape(layer.x).nominal();
            Vec::from_iter((size == [image[1] * side, image[2] * side]).then_some(Form::Pointwise))
        }
        _ => Vec::new(),
    }
}

/// The time of one node in some form, as it would be written.
fn cost(outer: &Graph, node: &Node, form: Form, device: &Device) -> Result<f64> {
    let mut b = Builder::new();
    let x = b.input(outer.ty(node.inputs[0]).clone())?;
    let mut constants =
        node.inputs[1..].iter().filter_map(|&input| outer.as_constant(input).cloned().map(|it| b.constant(it)));
    let (weights, bias) = (constants.next().unwrap_or(x), constants.next());
    let result = build(&mut b, Layer { op: node.op.clone(), x, weights, bias, name: node.name.clone() }, form)?;
    let graph = fold_constants(b.finish(&[result]))?;
    let names = || vec![String::new()];
    let signature = Signature { name: String::new(), inputs: names(), outputs: names(), graph };
    let module = legalize(Module { signatures: vec![signature], ..Module::default() }, device)?;
    let graph = &module.signatures[0].graph;
    Ok(graph.nodes().map(|node| device::node_nanos(graph, node, &device.profile)).sum())
}

fn build(b: &mut Builder, layer: Layer, form: Form) -> Result<Value> {
    match (form, &layer.op) {
        (Form::Pixels(pixels), &Op::Conv { window, .. }) => several_pixels(b, layer, window, pixels),
        (Form::Pointwise, &Op::TransposeConv { strides: [side, _], .. }) => pointwise(b, layer, side),
        _ => layer.build(b),
    }
}

fn repeated_bias(b: &mut Builder, layer: &Layer, times: usize) -> Option<Value> {
    layer.bias_values(b).map(|bias| b.constant(Tensor::vector(bias.repeat(times))))
}

fn several_pixels(b: &mut Builder, layer: Layer, mut window: Window, pixels: usize) -> Result<Value> {
    let (image, kernel, stride) = (b.shape(layer.x).clone(), b.shape(layer.weights).nominal(), window.strides[1]);
    let room = image[2].nominal() + window.padding[1][0] + window.padding[1][1];
    let width = (room - kernel[2]) / stride + 1;
    let padded_width = width.next_multiple_of(pixels);

    let shifted =
        |pixel| b.pad(layer.weights, &[[0, 0], [0, 0], [pixel * stride, (pixels - 1 - pixel) * stride], [0, 0]], None);
    let copies = (0..pixels).map(shifted).collect::<Result<Vec<_>>>()?;
    window.strides[1] *= pixels;
    window.padding[1][1] += ((padded_width - 1) * stride + kernel[2]).saturating_sub(room);
    let op = Op::Conv { window, groups: 1, activation: layer.op.activation() };
    let wide =
        Layer { op, weights: b.concat(&copies, 0)?, bias: repeated_bias(b, &layer, pixels), ..layer }.build(b)?;

    let shape = b.shape(wide).with(2, Dim::Fixed(padded_width)).with(3, Dim::Fixed(kernel[0]));
    let padded = b.reshape(wide, &shape)?;
    b.slice(padded, 2, 0, width)
}

fn pointwise(b: &mut Builder, layer: Layer, side: usize) -> Result<Value> {
    let kernel = b.shape(layer.weights).nominal();
    let by_tap = b.transpose(layer.weights, &[1, 2, 0, 3])?;
    let weights = b.reshape_fixed(by_tap, &[side * side * kernel[0], 1, 1, kernel[3]])?;
    let op = Op::Conv { window: Window::default(), groups: 1, activation: layer.op.activation() };
    let deep = Layer { op, weights, bias: repeated_bias(b, &layer, side * side), ..layer }.build(b)?;
    b.op(Op::DepthToSpace { block: side }, &[deep])
}
