//! Not written yet.
pub(crate) struct Decompositions;
impl Decompositions { pub fn load(_: Option<&std::path::Path>) -> crate::Result<Self> { Ok(Self) } }
