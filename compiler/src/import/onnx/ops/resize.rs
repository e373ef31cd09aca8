//! Resizing. Each axis becomes a table of source positions and weights. Where TFLite's own operators compute the same
//! tables they are used, and elsewhere gathers.

use itertools::Itertools;

use super::{Rule::*, Rules};
use crate::{
    Result,
    error::{ensure, refuse},
    import::{
        lower,
        onnx::node::{Node, at_least, axes},
    },
    ir::{Builder, DType, Dim, Dims, Interpolation, Op, Tensor, Value, inverse},
};

pub(super) const RULES: Rules = &[("Resize", One(resize)), ("Upsample", One(resize))];

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nearest,
    Linear,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Coordinates {
    HalfPixel,
    Symmetric,
    PyTorch,
    AlignCorners,
    Asymmetric,
    Centres,
    Crop,
}

#[derive(Clone, Copy)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: down when enlarging, and up when shrinking.
    ByDirection,
}

struct Method {
    mode: Mode,
    coordinates: Coordinates,
    rounding: Rounding,
    cubic_a: f64,
    antialias: bool,
    excludes_outside: bool,
}

struct Axis {
    axis: usize,
    from: usize,
    to: usize,
    scale: f64,
    region: [f64; 2],
}

fn resize(b: &mut Builder, n: &Node) -> Result<Value> {
    let (input, method, outside) = (n.input(0)?, Method::read(n)?, n.float("extrapolation_value", 0.0)?);
    let mut axes = resized_axes(b, n, input)?;
    let crops = method.coordinates == Coordinates::Crop;
    axes.retain(|it| it.from != it.to || it.scale != 1.0 || crops && it.region != [0.0, 1.0]);
    for it in &axes {
        ensure!(it.from > 0 && it.to > 0, InvalidModel, "axis {} is empty", it.axis);
        lower::table_len(&[it.to, method.taps(it)])?;
        // The specification maps the corner to a fractional size; runtimes map it to the last pixel.
        let is_disputed =
            method.coordinates == Coordinates::AlignCorners && (it.scale * it.from as f64 - it.to as f64).abs() > 1e-3;
        ensure!(
            !is_disputed,
            UnsupportedOps,
            "align_corners with a scale that gives no whole size: export it with sizes"
        );
    }
    let dtype = b.dtype(input);
    ensure!(method.mode == Mode::Nearest || dtype.is_float(), UnsupportedOps, "interpolation of {dtype}");
    if let Some(y) = builtin(b, input, &method, &axes)? {
        return Ok(y);
    }
    let mut x = axes.iter().try_fold(input, |x, axis| gathered(b, x, &method, axis))?;
    for it in axes.iter().filter(|_| crops) {
        let is_inside = (0..it.to).map(|at| (0.0..=it.from as f64 - 1.0).contains(&method.source(it, at)));
        let is_inside = b.constant(Tensor::bools(&[it.to], is_inside));
        let is_inside = lower::along(b, is_inside, it.axis, b.rank(x))?;
        x = b.select(is_inside, x, outside)?;
    }
    Ok(x)
}

fn resized_axes(b: &Builder, n: &Node, x: Value) -> Result<Vec<Axis>> {
    let listed = n.ints("axes")?.map_or_else(|| Ok((0..b.rank(x)).collect()), |ints| axes(ints, b.rank(x)))?;
    let numbers = |index, what| -> Result<_> { Ok(n.constant(b, index, what)?.map_or(Vec::new(), Tensor::to_f64s)) };
    let scales = match n.floats("scales")? {
        Some(scales) => scales.iter().map(|&scale| scale.into()).collect(),
        None => numbers(if is_early(n) { 1 } else { 2 }, "scales")?,
    };
    let sizes = n.optional(3)?.and_then(|sizes| b.ints(sizes)).unwrap_or_default();
    let regions = if is_early(n) { Vec::new() } else { numbers(1, "region")? };
    let count = listed.len();
    ensure!(scales.len() == count || sizes.len() == count, InvalidModel, "it needs {count} scales or sizes");

    let mut axes = Vec::new();
    for (at, &axis) in listed.iter().enumerate() {
        let (dim, size) = (b.shape(x)[axis], sizes.get(at).filter(|_| sizes.len() == count));
        let region = if regions.len() == 2 * count { [regions[at], regions[count + at]] } else { [0.0, 1.0] };
        let is_kept = size.map_or_else(|| scales[at] == 1.0, |size| size.dim() == Some(dim) && dim != Dim::Unknown);
        if dim.fixed().is_none() && is_kept && region == [0.0, 1.0] {
            continue;
        }
        let from = lower::size(b, x, axis)?;
        let to = match size.map(|size| size.known()) {
            Some(Some(to)) => to,
            Some(None) => refuse!(UnsupportedOps, "its sizes must be constant"),
            None => (from as f32 * scales[at] as f32) as i64,
        };
        let scale = if size.is_some() { to as f64 / from as f64 } else { scales[at] };
        axes.push(Axis { axis, from, to: at_least(0, to, "size")?, scale, region });
    }
    type Pick = Option<fn(f64, f64) -> f64>;
    let policies: [(_, Pick); 3] = [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let policy = n.choice("keep_aspect_ratio_policy", &policies)?.filter(|_| sizes.len() == count);
    if let Some(scale) = policy.and_then(|pick| axes.iter().map(|it| it.scale).reduce(pick)) {
        axes.iter_mut().for_each(|it| (it.scale, it.to) = (scale, (scale * it.from as f64).round() as usize));
    }
    Ok(axes)
}

fn is_early(n: &Node) -> bool {
    n.opset() < 11 || n.source.op == "Upsample"
}

impl Method {
    fn read(n: &Node) -> Result<Self> {
        use {Coordinates::*, Mode::*, Rounding::*};
        let modes = [("nearest", Nearest), ("linear", Linear), ("bilinear", Linear), ("cubic", Cubic)];
        let coordinates = [
            ("half_pixel", HalfPixel),
            ("half_pixel_symmetric", Symmetric),
            ("pytorch_half_pixel", PyTorch),
            ("align_corners", AlignCorners),
            ("asymmetric", Asymmetric),
            ("tf_half_pixel_for_nn", Centres),
            ("tf_crop_and_resize", Crop),
        ];
        let roundings =
            [("round_prefer_floor", HalfDown), ("round_prefer_ceil", HalfUp), ("floor", Down), ("ceil", Up)];
        let (coordinates, rounding) = match is_early(n) {
            true => (Asymmetric, ByDirection),
            false => (n.choice("coordinate_transformation_mode", &coordinates)?, n.choice("nearest_mode", &roundings)?),
        };
        Ok(Self {
            mode: n.choice("mode", &modes)?,
            coordinates,
            rounding,
            cubic_a: n.float("cubic_coeff_a", -0.75)?,
            antialias: n.flag("antialias", false)?,
            excludes_outside: n.flag("exclude_outside", false)?,
        })
    }

    /// Where an output position lies in the input.
    fn source(&self, &Axis { from, to, scale, region: [start, end], .. }: &Axis, at: usize) -> f64 {
        let (from, to, at) = (from as f64, to as f64, at as f64);
        // Runtimes divide in float32, which decides the ties of `nearest`.
        let shrunk = |at: f64| if self.mode == Mode::Nearest { (at as f32 / scale as f32).into() } else { at / scale };
        match self.coordinates {
            Coordinates::PyTorch | Coordinates::AlignCorners if to == 1.0 => 0.0,
            Coordinates::HalfPixel | Coordinates::PyTorch => shrunk(at + 0.5) - 0.5,
            Coordinates::Symmetric => (from - to / scale) / 2.0 + shrunk(at + 0.5) - 0.5,
            Coordinates::AlignCorners => at * (from - 1.0) / (to - 1.0),
            Coordinates::Asymmetric => shrunk(at),
            Coordinates::Centres => shrunk(at + 0.5),
            Coordinates::Crop if to == 1.0 => (start + end) / 2.0 * (from - 1.0),
            Coordinates::Crop => start * (from - 1.0) + at * (end - start) * (from - 1.0) / (to - 1.0),
        }
    }

    fn nearest(&self, axis: &Axis, at: usize) -> usize {
        let source = self.source(axis, at);
        let rounded = match self.rounding {
            Rounding::HalfDown => (source - 0.5).ceil(),
            Rounding::HalfUp => (source + 0.5).floor(),
            Rounding::Up => source.ceil(),
            Rounding::ByDirection if axis.scale < 1.0 => source.ceil(),
            Rounding::Down | Rounding::ByDirection => source.floor(),
        };
        (rounded as usize).min(axis.from - 1)
    }

    /// Antialiasing widens the filter by as much as the axis shrinks.
    fn sharpness(&self, axis: &Axis) -> f64 {
        if self.antialias { axis.scale.min(1.0) } else { 1.0 }
    }

    fn taps(&self, axis: &Axis) -> usize {
        match self.mode {
            Mode::Nearest => 1,
            Mode::Linear => 2 * (1.0 / self.sharpness(axis)).ceil() as u32 as usize,
            Mode::Cubic => 2 * (2.0 / self.sharpness(axis)).ceil() as u32 as usize,
        }
    }

    /// The input positions that an output position mixes, with their weights.
    fn filter(&self, axis: &Axis, at: usize) -> Vec<(usize, f64)> {
        let (source, taps, last) = (self.source(axis, at), self.taps(axis), axis.from as f64 - 1.0);
        let tap = |tap: usize| {
            let position = source.floor() + 1.0 + tap as f64 - (taps / 2) as f64;
            let distance = (position - source).abs() * self.sharpness(axis);
            let weight = match self.mode {
                _ if self.excludes_outside && !(0.0..=last).contains(&position) => 0.0,
                Mode::Cubic => cubic_weight(self.cubic_a, distance),
                _ => (1.0 - distance).max(0.0),
            };
            (position.clamp(0.0, last) as usize, weight)
        };
        let total: f64 = (0..taps).map(|at| tap(at).1).sum();
        (0..taps).map(tap).map(|(position, weight)| (position, weight / total)).collect()
    }

    /// TFLite's operator with these flags reads the same positions along this axis.
    fn is_builtin(&self, axis: &Axis, align_corners: bool, half_pixel: bool) -> bool {
        let (from, to, shift) = (axis.from as f64, axis.to as f64, if half_pixel { 0.5 } else { 0.0 });
        let step = if align_corners && to > 1.0 { (from - 1.0) / (to - 1.0) } else { from / to };
        let clamped = |position: f64| position.clamp(0.0, from - 1.0);
        (0..axis.to).all(|at| match self.mode {
            Mode::Nearest => {
                let position = (at as f32 + shift as f32) * step as f32;
                let rounded = if align_corners { position.round() } else { position.floor() };
                clamped(rounded.into()) as usize == self.nearest(axis, at)
            }
            Mode::Linear if self.sharpness(axis) == 1.0 => {
                (clamped((at as f64 + shift) * step - shift) - clamped(self.source(axis, at))).abs() < 1e-5
            }
            _ => false,
        })
    }
}

/// Keys' cubic filter.
fn cubic_weight(a: f64, distance: f64) -> f64 {
    match distance {
        ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        ..2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        _ => 0.0,
    }
}

fn builtin(b: &mut Builder, x: Value, method: &Method, axes: &[Axis]) -> Result<Option<Value>> {
    let matches = |&(corners, half): &(bool, bool)| axes.iter().all(|axis| method.is_builtin(axis, corners, half));
    let flags = [(false, false), (false, true), (true, false)].into_iter().find(matches);
    let changes_only = |allowed: &[usize]| axes.iter().all(|it| allowed.contains(&it.axis));
    let order = match b.rank(x) {
        3 | 4 if changes_only(&[2, 3]) => Some([0, 2, 3, 1]),
        4 if changes_only(&[1, 2]) => Some([0, 1, 2, 3]),
        _ => None,
    };
    let is_plain = !axes.is_empty() && b.dtype(x) == DType::F32 && method.coordinates != Coordinates::Crop;
    let (Some((align_corners, half_pixel)), Some(order), true) = (flags, order, is_plain) else { return Ok(None) };
    let image = if b.rank(x) == 3 { b.unsqueeze(x, 3)? } else { x };
    let len = |axis| axes.iter().find(|it| it.axis == axis).map_or_else(|| lower::size(b, image, axis), |it| Ok(it.to));
    let size = [len(order[1])?, len(order[2])?];
    let mode = if method.mode == Mode::Nearest { Interpolation::Nearest } else { Interpolation::Bilinear };
    let image = b.transpose(image, &order)?;
    let resized = b.op(Op::Resize { size, mode, align_corners, half_pixel }, &[image])?;
    let resized = b.transpose(resized, &inverse(&order))?;
    b.squeeze(resized, &(b.rank(x)..4).collect::<Dims>()).map(Some)
}

fn gathered(b: &mut Builder, x: Value, method: &Method, axis: &Axis) -> Result<Value> {
    if method.mode == Mode::Nearest {
        let positions = b.indices((0..axis.to).map(|at| method.nearest(axis, at)));
        return b.gather(x, positions, axis.axis);
    }
    let filters = (0..axis.to).map(|at| method.filter(axis, at)).collect_vec();
    let terms = (0..method.taps(axis)).map(|tap| {
        let positions = b.indices(filters.iter().map(|filter| filter[tap].0));
        let weights = b.constant(Tensor::vector(filters.iter().map(|filter| filter[tap].1 as f32).collect()));
        let (rows, weights) = (b.gather(x, positions, axis.axis)?, lower::along(b, weights, axis.axis, b.rank(x))?);
        b.mul(rows, weights)
    });
    let terms: Vec<Value> = terms.try_collect()?;
    super::sample::sum(b, terms)
}
