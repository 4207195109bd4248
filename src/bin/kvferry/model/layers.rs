//! Sets of layer numbers, written like `3-91/4, 92`.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::collections::BTreeSet;
use std::ops::Range;

/// At least one layer.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Layers(BTreeSet<u64>);

impl Layers {
    pub fn last(&self) -> u64 {
        self.0.last().copied().unwrap_or(0)
    }

    pub fn within(&self, stage: &Range<u64>) -> impl Iterator<Item = u64> {
        self.0.range(stage.clone()).copied()
    }
}

impl TryFrom<String> for Layers {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let mut layers = BTreeSet::new();
        for item in text.split(',').map(str::trim) {
            let advice = || format!("{item:?} names no layers; write 7, or 0-31, or 0-30/2 for every second one");
            for layer in parse(item).with_context(advice)? {
                ensure!(layers.insert(layer), "layer {layer} is listed twice");
            }
        }
        Ok(Self(layers))
    }
}

fn parse(item: &str) -> Option<impl Iterator<Item = u64> + use<>> {
    let (range, step) = item.split_once('/').unwrap_or((item, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u16>().ok());
    let (layers, step) = (u64::from(first?)..=u64::from(last?), usize::from(step?));
    (!layers.is_empty() && step > 0).then(|| layers.step_by(step))
}
