//! Settles each input's shape or value from what the source declares and what the user asks for.

use std::cell::RefCell;

use itertools::Itertools;
use serde_json::Value as Json;

use crate::{
    Input, Result,
    error::{ensure, error, refuse},
    ir::{Builder, DType, Dim, Dims, Element, Shape, Tensor, Type, Value},
};

/// A dimension as the source gives it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DeclaredDim {
    Fixed(usize),
    /// With the source's name for it, or none.
    Free(String),
}

pub(crate) struct Inputs<'a> {
    settings: &'a [Input],
    seen: RefCell<Vec<String>>,
}

impl<'a> Inputs<'a> {
    pub fn new(settings: &'a [Input]) -> Self {
        Self { settings, seen: RefCell::default() }
    }

    /// The user gave this name a shape or a value.
    pub fn is_set(&self, name: &str) -> bool {
        self.settings.iter().any(|setting| setting.name == name)
    }

    /// Adds an input to the graph and its name to `names`, or, if the user bound it, adds a constant instead.
    /// `declared` is `None` where the source doesn't give the rank.
    pub fn declare(
        &self,
        b: &mut Builder,
        names: &mut Vec<String>,
        name: &str,
        element: impl Into<Element>,
        declared: Option<&[DeclaredDim]>,
    ) -> Result<Value> {
        self.seen.borrow_mut().push(name.to_owned());
        b.set_name(name);
        let element = element.into();
        let settings = || self.settings.iter().rev().filter(|setting| setting.name == name);
        let asked = settings().find_map(|setting| setting.shape.as_deref());
        if let Some(value) = settings().find_map(|setting| setting.value.as_ref()) {
            ensure!(element.quant.is_none(), InvalidSpec, "input {name:?} is quantized, and can't be bound");
            return bind(b, name, element.dtype, value, asked, declared);
        }
        names.push(name.to_owned());
        b.input(Type::new(element, shape(name, asked, declared)?)).map_err(|e| e.within(format_args!("input {name:?}")))
    }

    /// Refuses a setting for an input that the model doesn't have.
    pub fn check_all_used(&self) -> Result<()> {
        let seen = self.seen.borrow();
        let Some(unused) = self.settings.iter().find(|setting| !seen.contains(&setting.name)) else { return Ok(()) };
        let known = seen.iter().unique().map(|name| format!("{name:?}")).join(", ");
        refuse!(InvalidSpec, "the model has no input {:?}: its inputs are {known}", unused.name)
    }
}

fn shape(name: &str, asked: Option<&[i64]>, declared: Option<&[DeclaredDim]>) -> Result<Shape> {
    match (asked, declared) {
        (Some(asked), _) => {
            let dim = |(axis, &size): (usize, &i64)| match usize::try_from(size) {
                Ok(size) => Ok(Dim::Fixed(size)),
                Err(_) if (axis, size) == (0, -1) => Ok(Dim::Batch(1)),
                Err(_) => Err(error!(InvalidSpec, "input {name:?}: only the first dimension can be left resizable")),
            };
            let shape: Shape = asked.iter().enumerate().map(dim).collect::<Result<_>>()?;
            check_fits(name, &shape, declared).map(|()| shape)
        }
        (None, Some(declared)) => {
            let dim = |(axis, dim): (usize, &DeclaredDim)| match dim {
                DeclaredDim::Fixed(size) => Ok(Dim::Fixed(*size)),
                // The batch, which may come again in a later place.
                DeclaredDim::Free(label)
                    if axis == 0 || !label.is_empty() && *dim == declared[0] && is_batch(label) =>
                {
                    Ok(Dim::ONE)
                }
                DeclaredDim::Free(label) => {
                    let label = if label.is_empty() { String::new() } else { format!(" ({label:?})") };
                    let example = declared.iter().enumerate().map(|(axis, dim)| match dim {
                        DeclaredDim::Fixed(size) => size.to_string(),
                        DeclaredDim::Free(_) => if axis == 0 { "1" } else { "SIZE" }.to_owned(),
                    });
                    refuse!(
                        InvalidSpec,
                        "input {name:?} has a free dimension {axis}{label}: set it with --input {name}={} or spec.inputs[].shape",
                        example.format("x")
                    )
                }
            };
            declared.iter().enumerate().map(dim).collect()
        }
        (None, None) => refuse!(
            InvalidSpec,
            "input {name:?} has no shape: set it with --input {name}=1x224x224x3 (nothing after = is a scalar) or spec.inputs[].shape"
        ),
    }
}

fn is_batch(label: &str) -> bool {
    label.to_lowercase().contains("batch")
}

fn check_fits(name: &str, shape: &Shape, declared: Option<&[DeclaredDim]>) -> Result<()> {
    let Some(declared) = declared else { return Ok(()) };
    let fits = |(declared, dim): (&DeclaredDim, &Dim)| match declared {
        DeclaredDim::Fixed(size) => *dim == Dim::Fixed(*size),
        DeclaredDim::Free(_) => true,
    };
    let sizes = declared.iter().map(|dim| match dim {
        DeclaredDim::Fixed(size) => size.to_string(),
        DeclaredDim::Free(_) => "?".to_owned(),
    });
    ensure!(
        declared.len() == shape.rank() && declared.iter().zip(shape.iter()).all(fits),
        InvalidSpec,
        "input {name:?} is [{}] in the model, which {shape} doesn't fit: export the model with that dimension free",
        sizes.format(",")
    );
    Ok(())
}

/// One number fills the input's shape; nested lists give their own.
fn bind(
    b: &mut Builder,
    name: &str,
    dtype: DType,
    value: &Json,
    asked: Option<&[i64]>,
    declared: Option<&[DeclaredDim]>,
) -> Result<Value> {
    let (mut dims, mut level) = (Dims::new(), vec![value]);
    while let Some(Json::Array(first)) = level.first() {
        dims.push(first.len());
        let rows = level.iter().map(|row| row.as_array().filter(|row| row.len() == first.len()));
        let rows: Option<Vec<_>> = rows.collect();
        level = rows
            .ok_or_else(|| error!(InvalidSpec, "the lists bound to {name:?} are ragged"))?
            .into_iter()
            .flatten()
            .collect();
    }
    let tensor = elements(dtype, &dims, &level)
        .ok_or_else(|| error!(InvalidSpec, "input {name:?} is {dtype}, and can't be bound to {value}"))?;
    let constant = b.constant(tensor);
    match (&dims[..], asked, declared) {
        ([], None, None) => Ok(constant),
        ([], ..) => b.broadcast(constant, &shape(name, asked, declared)?),
        _ => check_fits(name, &Shape::of(&dims), declared).map(|()| constant),
    }
}

/// `None` unless the type holds every value.
fn elements(dtype: DType, dims: &[usize], values: &[&Json]) -> Option<Tensor> {
    if let (DType::I64, Some(exact)) = (dtype, values.iter().map(|value| value.as_i64()).collect()) {
        return Some(Tensor::new::<i64>(dims, exact));
    }
    let number = |value: &&Json| value.as_f64().or(value.as_bool().map(f64::from));
    let numbers: Vec<f64> = values.iter().map(number).collect::<Option<_>>()?;
    let tensor = Tensor::from_f64s(dtype, dims, numbers.iter().copied());
    (dtype.is_float() || tensor.to_f64s() == numbers).then_some(tensor)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{DeclaredDim::*, *};

    fn declare(shape: Option<&[i64]>, value: Option<Json>, declared: &[DeclaredDim]) -> Result<String> {
        let settings = [Input { name: "x".into(), shape: shape.map(Vec::from), value }];
        let mut b = Builder::new();
        let x = Inputs::new(&settings).declare(&mut b, &mut Vec::new(), "x", DType::I32, Some(declared))?;
        Ok(b.as_constant(x).map_or_else(|| b.ty(x).to_string(), |tensor| format!("{tensor:?}")))
    }

    #[test]
    fn a_free_batch_becomes_one_unless_it_is_kept() {
        let declared = [Free("N".into()), Fixed(3)];
        assert_eq!(declare(None, None, &declared).unwrap(), "int32[1,3]");
        assert_eq!(declare(Some(&[-1, 3]), None, &declared).unwrap(), "int32[N,3]");
    }

    #[test]
    fn any_other_free_dimension_names_the_flag() {
        let message = declare(None, None, &[Free(String::new()), Free("samples".into())]).unwrap_err().message;
        assert!(message.contains(r#"free dimension 1 ("samples"): set it with --input x=1xSIZE"#), "{message}");
    }

    #[test]
    fn a_shape_must_fit_the_fixed_dimensions() {
        assert!(
            declare(Some(&[1, 4]), None, &[Fixed(1), Fixed(3)]).unwrap_err().message.contains("[1,3] in the model")
        );
    }

    #[test]
    fn a_bound_number_fills_the_shape_and_must_fit_the_type() {
        assert_eq!(declare(None, Some(json!(7)), &[Fixed(2)]).unwrap(), "int32[2] [7.0, 7.0]");
        assert_eq!(declare(None, Some(json!([[1], [2]])), &[Fixed(2), Fixed(1)]).unwrap(), "int32[2,1] [1.0, 2.0]");
        assert!(declare(None, Some(json!(0.5)), &[]).is_err());
        assert!(declare(None, Some(json!([[1], [2, 3]])), &[Fixed(2), Fixed(1)]).is_err());
    }
}
