//! When two results count as the same. docs/verification.md explains these figures.

use std::fmt;

use super::snr::Power;
use crate::{
    interpret::dequantize,
    ir::{DType, Dims, Element, Module, Op, Shape, Tensor},
};

/// The error allowed in a float output, as a share of its largest value.
const SHARE: f64 = 1e-3;
/// Outputs that are all smaller than this are judged as if they reached it.
const SMALLEST_SCALE: f64 = 1e-6;
/// How many times the effect of disturbed rounding is allowed on top.
const SENSITIVITY_MARGIN: f64 = 4.0;
/// In a source that rounds its values itself, an output may be off by this many steps, or else keep this ratio.
const ROUNDED_STEPS: f64 = 2.0;
const ROUNDED_DB: f64 = 20.0;

/// An output as the numbers that it stands for.
pub(super) struct Reals {
    pub dims: Dims,
    pub values: Vec<f64>,
    /// It holds indices, counts or flags.
    pub is_discrete: bool,
    step: f64,
}

impl Reals {
    pub fn of(tensor: &Tensor, element: &Element) -> Self {
        let step = element.quant.iter().flat_map(|quant| &quant.scales).fold(0.0, |step, &scale| scale.max(step));
        let reals = dequantize(tensor, element);
        Self {
            dims: reals.dims().into(),
            values: reals.to_f64s(),
            is_discrete: !reals.dtype().is_float(),
            step: step.into(),
        }
    }

    /// It says nothing of the model.
    pub fn is_void(&self) -> bool {
        !self.values.is_empty() && !self.values.iter().any(|value| value.is_finite())
    }

    /// Where the reference is not finite, arithmetic that is otherwise equal may differ, so anything goes.
    fn errors<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = f64> + 'a {
        self.values.iter().zip(&other.values).map(|(wanted, got)| match (got - wanted).abs() {
            _ if !wanted.is_finite() => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tolerance {
    Float,
    /// The source is quantized or in half precision, so the last bit of a sum can move a value by a whole step.
    Rounded,
}

pub(super) enum Mismatch {
    Shape { wanted: Shape, got: Shape },
    Value { at: Dims, wanted: f64, got: f64, allowed: f64 },
}

impl Tolerance {
    pub fn of(source: &Module) -> Self {
        let rounds = source.all_graphs().into_iter().any(|graph| {
            graph.nodes().any(|node| {
                let makes_halves =
                    !node.inputs.is_empty() && node.outputs.iter().any(|&x| graph.dtype(x) == DType::F16);
                makes_halves || graph.is_quantized(node) || matches!(node.op, Op::FakeQuant { .. })
            })
        });
        if rounds || source.extras.half_weights { Self::Rounded } else { Self::Float }
    }

    /// Finds the worst element beyond the tolerance. `disturbed` are the source's own results under other roundings.
    pub fn compare(self, wanted: &Reals, got: &Reals, disturbed: &[&Reals]) -> Option<Mismatch> {
        if disturbed
            .iter()
            .any(|other| other.dims != disturbed[0].dims || other.dims != wanted.dims && other.dims == got.dims)
        {
            return None;
        }
        if wanted.dims != got.dims {
            return Some(Mismatch::Shape { wanted: Shape::of(&wanted.dims), got: Shape::of(&got.dims) });
        }
        let mut spread = vec![0f64; wanted.values.len()];
        for pair in disturbed.windows(2) {
            spread.iter_mut().zip(pair[0].errors(pair[1])).for_each(|(spread, error)| *spread = spread.max(error));
        }
        let largest = |values: &[f64]| values.iter().filter(|x| x.is_finite()).fold(0f64, |max, x| max.max(x.abs()));
        let mut allowed = SHARE * largest(&wanted.values).max(SMALLEST_SCALE) + SENSITIVITY_MARGIN * largest(&spread);
        if wanted.is_discrete {
            allowed = 0.0;
        } else if self == Self::Rounded {
            if Power::of(&wanted.values, &got.values).decibels() >= ROUNDED_DB {
                return None;
            }
            allowed += ROUNDED_STEPS * wanted.step.max(got.step);
        }
        let is_unstable = |at: usize| spread[at].is_infinite() || wanted.is_discrete && spread[at] > 0.0;
        let beyond = || wanted.errors(got).enumerate().filter(|&(at, error)| error > allowed && !is_unstable(at));
        // A few runs find only some of the elements that can flip.
        let unstable = (0..spread.len()).filter(|&at| is_unstable(at)).count();
        let (worst, _) = beyond().max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| beyond().count() > unstable)?;
        let mut at = wanted.dims.clone();
        at.iter_mut().rev().fold(worst, |rest, len| rest / std::mem::replace(len, rest % *len));
        Some(Mismatch::Value { at, wanted: wanted.values[worst], got: got.values[worst], allowed })
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Shape { ref wanted, ref got } => write!(f, "has the shape {got}, not {wanted}"),
            Self::Value { ref at, wanted, got, allowed } => {
                write!(f, "is {} at {at:?}, not {} (within {allowed:.1e})", got as f32, wanted as f32)
            }
        }
    }
}
