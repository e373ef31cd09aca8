//! Stores a constant without its zeros: compressed sparse rows along the last axis.

use bytes::Bytes;

use super::{
    options::int32,
    schema::{dimension, sparsity},
    tables::{Offset, Slot, Tables},
};
use crate::ir::Tensor;

/// The tensor's sparsity table, and the elements that are not zero. The tensor has at least one axis and one element.
pub(super) fn compress(tables: &mut Tables, tensor: &Tensor) -> (Offset, Bytes) {
    let (rows, columns) = tensor.dims().split_at(tensor.rank() - 1);
    let size = tensor.dtype().size();
    let (mut kept, mut segments, mut indices) = (Vec::new(), vec![0], Vec::new());
    for row in tensor.bytes().chunks_exact(columns[0] * size) {
        for (column, element) in row.chunks_exact(size).enumerate().filter(|(_, it)| it.iter().any(|&byte| byte != 0)) {
            indices.push(column);
            kept.extend_from_slice(element);
        }
        segments.push(indices.len());
    }

    let dense = |&size| tables.table(&[(dimension::DENSE_SIZE, Slot::index(size))]);
    let mut dimensions: Vec<_> = rows.iter().map(dense).collect();
    let ((segments_kind, segments), (indices_kind, indices)) = (narrowest(tables, &segments), narrowest(tables, &indices));
    dimensions.push(tables.table(&[
        (dimension::IS_SPARSE, Slot::Byte(1)),
        (dimension::SEGMENTS_KIND, segments_kind),
        (dimension::SEGMENTS, segments.into()),
        (dimension::INDICES_KIND, indices_kind),
        (dimension::INDICES, indices.into()),
    ]));
    let order = tables.words(&(0..int32(tensor.rank())).collect::<Vec<_>>());
    let dimensions = tables.vector(&dimensions);
    (tables.table(&[(sparsity::TRAVERSAL_ORDER, order.into()), (sparsity::DIMENSIONS, dimensions.into())]), kept.into())
}

/// A member of the `SparseIndexVector` union, and its kind.
fn narrowest(tables: &mut Tables, numbers: &[usize]) -> (Slot, Offset) {
    fn all_as<T: TryFrom<usize>>(numbers: &[usize]) -> Option<Vec<T>> {
        numbers.iter().map(|&number| number.try_into().ok()).collect()
    }
    let (kind, vector) = if let Some(bytes) = all_as::<u8>(numbers) {
        (3, tables.vector(&bytes))
    } else if let Some(shorts) = all_as::<u16>(numbers) {
        (2, tables.vector(&shorts))
    } else {
        (1, tables.vector(&numbers.iter().copied().map(int32).collect::<Vec<_>>()))
    };
    (Slot::Byte(kind), tables.table(&[(0, vector.into())]))
}
