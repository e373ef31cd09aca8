//! Convolutions and pooling. The IR's are channels-last, so each stands between transposes until layouts are assigned.

use itertools::{Itertools, izip};

use super::{
    Rule::*,
    Rules,
    quantized::moved,
    shape::{channels_first, channels_last, filled, joined},
};
use crate::{
    Result,
    error::{ensure, refuse},
    import::{
        lower::{
            self,
            index::{self, Combine},
            math,
            window::{self, Sliding},
        },
        onnx::node::{Node, all_at_least, at_least, missing},
    },
    ir::{Binary, Builder, DType, Dim, Dims, Extreme, Op, Pool, Reduce, Shape, Tensor, Unary, Value, product},
};

pub(super) const RULES: Rules = &[
    ("AveragePool", One(|b, n| average_pool(b, n, n.input(0)?))),
    ("CausalConvWithState", Many(causal_conv)),
    ("Col2Im", One(col2im)),
    ("Conv", One(|b, n| conv(b, n, n.input(0)?, n.input(1)?, n.optional(2)?))),
    ("ConvTranspose", One(conv_transpose)),
    ("GlobalAveragePool", One(|b, n| global_pool(b, Reduce::Mean, n.input(0)?))),
    ("GlobalLpPool", One(|b, n| p_norm(b, n, |b, powers| global_pool(b, Reduce::Sum, powers)))),
    ("GlobalMaxPool", One(|b, n| global_pool(b, Reduce::Max, n.input(0)?))),
    ("LpPool", One(|b, n| p_norm(b, n, |b, powers| sum_pool(b, n, powers)))),
    ("MaxPool", Many(max_pool)),
    ("MaxUnpool", One(max_unpool)),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Explicit,
    Valid,
    /// The odd element of padding goes after.
    Upper,
    Lower,
}

fn auto_pad(n: &Node) -> Result<AutoPad> {
    use AutoPad::*;
    n.choice(
        "auto_pad",
        &[("NOTSET", Explicit), ("", Explicit), ("VALID", Valid), ("SAME_UPPER", Upper), ("SAME_LOWER", Lower)],
    )
}

/// The strides, dilations and pads as they are written.
pub(super) fn explicit(n: &Node, axes: usize) -> Result<Sliding> {
    let pads = n.counts("pads", 2 * axes, 0)?;
    let padding = (0..axes).map(|axis| [pads[axis], pads[axes + axis]]).collect();
    Ok(Sliding { strides: n.counts("strides", axes, 1)?, dilations: n.counts("dilations", axes, 1)?, padding })
}

fn sliding(b: &Builder, n: &Node, x: Value, kernel: &[usize]) -> Result<Sliding> {
    ensure!(kernel.len() + 2 == b.rank(x), InvalidModel, "a kernel of {kernel:?} doesn't fit {}", b.ty(x));
    let (mut sliding, auto_pad) = (explicit(n, kernel.len())?, auto_pad(n)?);
    for (axis, &len) in kernel.iter().enumerate() {
        sliding.padding[axis] = match auto_pad {
            AutoPad::Explicit => continue,
            AutoPad::Valid => [0, 0],
            _ => sliding.same_padding(axis, lower::size(b, x, axis + 2)?, len),
        };
        if auto_pad == AutoPad::Lower {
            sliding.padding[axis].reverse();
        }
    }
    Ok(sliding)
}

/// The kernel's sizes, which its weights give.
pub(super) fn kernel_of(b: &Builder, n: &Node, weights: Value) -> Result<Dims> {
    let kernel = lower::sizes(b, weights, 2)?;
    let agrees = n.ints("kernel_shape")?.is_none_or(|said| said.iter().copied().eq(kernel.iter().map(|&k| k as i64)));
    ensure!(agrees && !kernel.is_empty(), InvalidModel, "its kernel's shape doesn't fit the weights {}", b.ty(weights));
    Ok(kernel)
}

pub(super) fn conv(b: &mut Builder, n: &Node, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let sliding = sliding(b, n, x, &kernel_of(b, n, weights)?)?;
    let (x, weights) = (channels_last(b, x)?, channels_last(b, weights)?);
    let y = window::conv(b, x, weights, bias, &sliding, n.count("group", Some(1))?)?;
    channels_first(b, y)
}

fn conv_transpose(b: &mut Builder, n: &Node) -> Result<Value> {
    let ([x, weights], groups) = (n.inputs()?, n.count("group", Some(1))?);
    let (kernel, image) = (kernel_of(b, n, weights)?, lower::sizes(b, x, 2)?);
    let (axes, auto_pad) = (kernel.len(), auto_pad(n)?);
    let (mut sliding, extra) = (explicit(n, axes)?, n.counts("output_padding", axes, 0)?);
    // It may list the batch and the channels too.
    let asked =
        n.ints("output_shape")?.map(|all| all_at_least(1, &all[all.len().saturating_sub(axes)..], "output shape"));
    let asked = asked.transpose()?.filter(|asked| !asked.is_empty());
    let fits = image.len() == axes && asked.as_ref().is_none_or(|asked| asked.len() == axes);
    ensure!(fits, InvalidModel, "a kernel of {kernel:?} doesn't fit {}", b.ty(x));

    let mut output = Dims::new();
    for axis in 0..axes {
        let stride = sliding.strides[axis];
        let full = image[axis].saturating_sub(1) * stride + sliding.reach(axis, kernel[axis]) + extra[axis];
        let len = match (&asked, auto_pad) {
            (Some(asked), _) => asked[axis],
            (None, AutoPad::Upper | AutoPad::Lower) => image[axis] * stride,
            (None, AutoPad::Valid) => full,
            (None, AutoPad::Explicit) => full.saturating_sub(sliding.padding[axis].iter().sum()),
        };
        if asked.is_some() || auto_pad != AutoPad::Explicit {
            let total = full.saturating_sub(len);
            sliding.padding[axis][0] = if auto_pad == AutoPad::Upper { total / 2 } else { total - total / 2 };
        }
        output.push(at_least(1, len as i64, "output shape")?);
    }

    // From [groups * I, O, kernel..] to [groups * O, kernel.., I].
    let (channels, outputs, taps) = (lower::size(b, weights, 0)?, lower::size(b, weights, 1)?, Shape::of(&kernel));
    ensure!(channels % groups == 0, InvalidModel, "{channels} channels don't make {groups} groups");
    let weights = b.reshape_fixed(weights, &[groups, channels / groups, outputs * taps.elements().nominal()])?;
    let weights = b.transpose(weights, &[0, 2, 1])?;
    let weights =
        lower::reshape(b, weights, [&[Dim::Fixed(groups * outputs)], &taps, &[Dim::Fixed(channels / groups)]])?;
    let x = channels_last(b, x)?;
    let y = window::transpose_conv(b, x, weights, n.optional(2)?, &sliding, groups, &output)?;
    channels_first(b, y)
}

fn causal_conv(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let [x, weights] = n.inputs()?;
    let (channels, len) = (lower::size(b, x, 1)?, lower::size(b, x, 2)?);
    let history = lower::size(b, weights, 2)?.saturating_sub(1);
    let padded = match n.optional(3)? {
        Some(past) => joined(b, &[past, x], 2)?,
        None => b.pad(x, &[[0, 0], [0, 0], [history, 0]], None)?,
    };
    let (rows, weights) = (channels_last(b, padded)?, channels_last(b, weights)?);
    let mut y = window::conv(b, rows, weights, n.optional(2)?, &Sliding::dense(1), channels)?;
    if n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])? {
        y = math::swish(b, y, 1.0)?;
    }
    Ok(vec![channels_first(b, y)?, b.slice(padded, 2, len, history)?])
}

pub(super) fn global_pool(b: &mut Builder, kind: Reduce, x: Value) -> Result<Value> {
    b.reduce(kind, x, &(2..b.rank(x)).collect::<Dims>(), true)
}

struct Pooling {
    kernel: Dims,
    sliding: Sliding,
    /// After each axis: the further padding that `ceil_mode` needs for a last, partial window.
    overhang: Dims,
}

impl Pooling {
    fn read(b: &Builder, n: &Node, x: Value) -> Result<Self> {
        let kernel = all_at_least(1, n.ints("kernel_shape")?.ok_or_else(|| missing("kernel shape"))?, "kernel shape")?;
        let sliding = sliding(b, n, x, &kernel)?;
        let rounds_up = n.flag("ceil_mode", false)?;
        let overhang = kernel.iter().enumerate().map(|(axis, &len)| {
            if !rounds_up {
                return Ok(0);
            }
            let ([before, after], stride) = (sliding.padding[axis], sliding.strides[axis]);
            let (end, reach) = (before + lower::size(b, x, axis + 2)?, sliding.reach(axis, len));
            let last_start = (end + after).saturating_sub(reach).next_multiple_of(stride);
            // A window never starts in the padding after the image.
            Ok(if last_start < end { (last_start + reach).saturating_sub(end + after) } else { 0 })
        });
        Ok(Self { overhang: overhang.collect::<Result<_>>()?, kernel, sliding })
    }

    /// Makes the overhang part of the padding.
    fn overhanging(mut self) -> Self {
        self.sliding.padding.iter_mut().zip(&mut self.overhang).for_each(|(pad, more)| pad[1] += std::mem::take(more));
        self
    }

    /// With `counts_padding`, the padding is zeros. The overhang never counts.
    fn apply(mut self, b: &mut Builder, kind: Pool, x: Value, counts_padding: bool) -> Result<Value> {
        let mut x = channels_last(b, x)?;
        if counts_padding {
            x = b.pad(x, &[&[[0, 0]], &self.sliding.padding[..], &[[0, 0]]].concat(), None)?;
            self.sliding.padding.fill([0, 0]);
        }
        let Self { kernel, sliding, .. } = self.overhanging();
        let y = window::pool(b, kind, x, &kernel, &sliding)?;
        channels_first(b, y)
    }
}

pub(super) fn average_pool(b: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    Pooling::read(b, n, x)?.apply(b, Pool::Average, x, n.flag("count_include_pad", false)?)
}

fn sum_pool(b: &mut Builder, n: &Node, x: Value) -> Result<Value> {
    let pooling = Pooling::read(b, n, x)?.overhanging();
    let taps = pooling.kernel.iter().map(|&len| len as f64).product::<f64>();
    let mean = pooling.apply(b, Pool::Average, x, true)?;
    b.mul(mean, taps)
}

fn p_norm(b: &mut Builder, n: &Node, sum: impl Fn(&mut Builder, Value) -> Result<Value>) -> Result<Value> {
    let (p, magnitudes) = (n.count("p", Some(2))? as f64, b.unary(Unary::Abs, n.input(0)?)?);
    let powers = b.binary(Binary::Pow, magnitudes, p)?;
    let total = sum(b, powers)?;
    b.binary(Binary::Pow, total, p.recip())
}

fn max_pool(b: &mut Builder, n: &Node) -> Result<Vec<Value>> {
    let is_column_major = n.flag("storage_order", false)?;
    let y = moved(b, n, |b, n| {
        let x = n.input(0)?;
        let reals = b.cast(x, DType::F32)?;
        let y = Pooling::read(b, n, x)?.apply(b, Pool::Max, reals, false)?;
        b.cast(y, b.dtype(x))
    })?;
    if !n.wants(1) {
        return Ok(vec![y]);
    }
    let x = n.input(0)?;
    let (image, Pooling { kernel, sliding, .. }) = (lower::sizes(b, x, 2)?, Pooling::read(b, n, x)?.overhanging());
    let (taps, shape) = (Shape::of(&kernel).elements().nominal(), b.shape(x).clone());
    // Padding stands in for the window's first real element, which wins a tie with itself.
    let places = window_places(&image, &kernel, &sliding)?.into_iter().chunks(taps);
    let places = places.into_iter().flat_map(|window| {
        let window = window.collect_vec();
        let first = window.iter().flatten().next().copied().unwrap_or(0);
        window.into_iter().map(move |place| place.unwrap_or(first))
    });
    let places = places.collect_vec();
    let (windows, area) = (places.len() / taps, product(&shape[2..]));
    let planes = b.reshape(x, &[product(&shape[..2]), area])?;
    let table = b.indices(places.iter().copied());
    let patches = b.reshape_fixed(table, &[windows, taps])?;
    let patches = b.gather(planes, patches, 1)?;
    let best = b.op(Op::ArgReduce { kind: Extreme::Max, axis: 2, dtype: DType::I32 }, &[patches])?;
    let firsts = b.indices((0..windows).map(|window| window * taps));
    let best = b.add(best, firsts)?;
    let transposed = |place: &usize| {
        let digits =
            image.iter().rev().scan(*place, |rest, len| Some((std::mem::replace(rest, *rest / len) % len, len)));
        digits.fold(0, |place, (digit, len)| place * len + digit)
    };
    let table = if is_column_major { b.indices(places.iter().map(transposed)) } else { table };
    let (within, plane) = (b.gather(table, best, 0)?, index::positions(b, planes, 0)?);
    let starts = b.mul(plane, area.nominal() as f64)?;
    let indices = b.add(within, starts)?;
    let indices = b.reshape(indices, &b.shape(y).clone())?;
    Ok(vec![y, b.cast(indices, DType::I64)?])
}

/// For each window, and each tap in it: the row-major place in the image, or `None` in the padding.
fn window_places(image: &[usize], kernel: &[usize], sliding: &Sliding) -> Result<Vec<Option<usize>>> {
    let counts = (0..image.len()).map(|axis| {
        let room = image[axis] + sliding.padding[axis].iter().sum::<usize>();
        room.checked_sub(sliding.reach(axis, kernel[axis])).map(|slack| slack / sliding.strides[axis] + 1)
    });
    let Some(counts) = counts.collect::<Option<Dims>>() else { refuse!(InvalidModel, "the kernel doesn't fit") };
    lower::table_len(image)?;
    lower::table_len(&[&counts, kernel].concat())?;
    let grid = |dims: &[usize]| dims.iter().map(|&len| 0..len).multi_cartesian_product();
    let place = |(window, tap): (Vec<usize>, &Vec<usize>)| {
        (0..image.len()).try_fold(0, |place, axis| {
            let padded = window[axis] * sliding.strides[axis] + tap[axis] * sliding.dilations[axis];
            let at = padded.checked_sub(sliding.padding[axis][0]).filter(|&at| at < image[axis])?;
            Some(place * image[axis] + at)
        })
    };
    Ok(grid(&counts).cartesian_product(&grid(kernel).collect_vec()).map(place).collect())
}

fn max_unpool(b: &mut Builder, n: &Node) -> Result<Value> {
    let [x, places] = n.inputs()?;
    let sizes = lower::sizes(b, x, 0)?;
    let axes = sizes.len().saturating_sub(2);
    let (kernel, sliding) = (n.counts("kernel_shape", axes, 1)?, explicit(n, axes)?);
    let image = izip!(sizes.iter().skip(2), &kernel, &sliding.strides, &sliding.padding)
        .map(|(len, kernel, stride, pad)| (len.saturating_sub(1) * stride + kernel).saturating_sub(pad[0] + pad[1]));
    let natural: Dims = sizes.iter().copied().take(2).chain(image).collect();
    let asked =
        n.constant_ints(b, 2, "output shape")?.map(|asked| all_at_least(0, &asked, "output shape")).transpose()?;
    // The specification's example and ONNX Runtime disagree on what the indices then count in.
    ensure!(asked.is_none_or(|asked| asked == natural), UnsupportedOps, "an output shape other than {natural:?}");
    let zeros = filled(b, b.dtype(x), &Shape::of(&natural), 0.0)?;
    let places = b.cast(places, DType::I32)?;
    index::scatter(b, zeros, natural.len(), places, x, Combine::Replace)
}

fn col2im(b: &mut Builder, n: &Node) -> Result<Value> {
    let x = n.input(0)?;
    let sizes = |index, what| all_at_least(1, &n.constant_ints(b, index, what)?.ok_or_else(|| missing(what))?, what);
    let (image, block) = (sizes(1, "image shape")?, sizes(2, "block shape")?);
    ensure!(image.len() == block.len() && !image.is_empty(), InvalidModel, "blocks of {block:?} don't fit {image:?}");
    let places = window_places(&image, &block, &explicit(n, image.len())?)?;
    let (area, taps) = (image.iter().product::<usize>(), block.iter().product::<usize>());
    let (batch, channels) = (lower::size(b, x, 0)?, lower::size(b, x, 1)? / taps);
    let columns = b.reshape_fixed(x, &[batch * channels, taps, places.len() / taps])?;
    let columns = b.transpose(columns, &[2, 1, 0])?;
    let columns = b.reshape_fixed(columns, &[places.len(), batch * channels])?;
    // What falls in the padding goes to one more row.
    let rows = b.constant(Tensor::new(&[places.len(), 1], places.iter().map(|at| at.unwrap_or(area) as i32).collect()));
    let sums = b.op(Op::ScatterNd([area + 1, batch * channels][..].into()), &[rows, columns])?;
    let sums = b.slice(sums, 0, 0, area)?;
    let planes = b.transpose(sums, &[1, 0])?;
    b.reshape_fixed(planes, &[&[batch, channels], &image[..]].concat())
}
