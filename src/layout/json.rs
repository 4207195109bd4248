//! The versioned JSON form of a layout.

use super::{Group, Layout, Tensor};
use crate::Result;
use crate::error::{ensure, error};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<'a> {
    version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    model: Option<Cow<'a, str>>,
    groups: Cow<'a, [Group]>,
    tensors: Cow<'a, [Tensor]>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

impl Layout {
    /// Reads a layout from its JSON form, and checks it.
    pub fn from_json(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let parsed = serde_json::from_str::<Document>(text);
        // A newer file has fields that we do not know, and its version is the better explanation.
        let version = match &parsed {
            Ok(document) => document.version,
            Err(_) => serde_json::from_str::<Versioned>(text).map_or(VERSION, |file| file.version),
        };
        ensure!(
            version == VERSION,
            Layout,
            "the layout has format version {version} and this kvferry reads version {VERSION}; upgrade kvferry"
        );
        let document = parsed.map_err(|cause| error!(Layout, "cannot read the layout: {cause}"))?;
        let mut layout = Self { model: document.model.map(Cow::into_owned), ..Self::default() };
        document.groups.into_owned().into_iter().try_for_each(|group| layout.group(group))?;
        document.tensors.into_owned().into_iter().try_for_each(|tensor| layout.tensor(tensor))?;
        Ok(layout)
    }

    /// The JSON form, which every later release reads.
    pub fn to_json(&self) -> String {
        let document = Document {
            version: VERSION,
            model: self.model().map(Cow::from),
            groups: self.groups().into(),
            tensors: self.tensors().into(),
        };
        serde_json::to_string(&document).expect("a layout holds only text and finite numbers")
    }
}
