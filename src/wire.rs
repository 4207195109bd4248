//! How a message grows within a wire version: by a last field, which older peers neither send nor read.

use serde::{Deserialize, Deserializer};

/// Reads such a field. It must be the last of its frame.
pub(crate) fn optional<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(T::deserialize(from).unwrap_or_default())
}
