//! Shapes: how one engine runs a model, written like `tp=8,dcp=8,dtype=fp8`.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use kvferry::{Dtype, Role};
use std::str::FromStr;

const MAX_RANKS: u64 = 1024;
const MAX_BLOCK: u64 = 1 << 20;
const TOKEN_MAJOR: [Role; 5] = [Role::Block, Role::Token, Role::Head, Role::Kv, Role::Dim];
const HEAD_MAJOR: [Role; 5] = [Role::Block, Role::Head, Role::Token, Role::Kv, Role::Dim];

/// An engine's parallelism and cache settings. The defaults are vLLM's.
pub struct Shape {
    pub(super) tp: u64,
    pub(super) pp: u64,
    pub(super) dcp: u64,
    /// How many consecutive tokens a DCP rank owns.
    pub(super) interleave: u64,
    pub(super) block: Option<u64>,
    pub(super) dtype: Dtype,
    pub(super) axes: Vec<Role>,
    pub(super) conv: ConvOrder,
}

/// How a convolution state lies in its page.
#[derive(Clone, Copy)]
pub(super) enum ConvOrder {
    RowsOfChannels,
    ChannelsOfRows,
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut shape = Self {
            tp: 1,
            pp: 1,
            dcp: 1,
            interleave: 1,
            block: None,
            dtype: Dtype::Bf16,
            axes: TOKEN_MAJOR.into(),
            conv: ConvOrder::RowsOfChannels,
        };
        let settings = settings(&text.to_ascii_lowercase())?;
        if let Some(key) = settings.iter().map(|(key, _)| key).duplicates().next() {
            bail!("{key}= is given twice; keep one");
        }
        for (key, value) in &settings {
            shape.set(key, value)?;
        }
        let Self { tp, pp, .. } = shape;
        ensure!(tp * pp <= MAX_RANKS, "tp={tp} and pp={pp} make {} ranks; the limit is {MAX_RANKS}", tp * pp);
        Ok(shape)
    }
}

impl Shape {
    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let count = |max| {
            let count = value.parse().ok().filter(|count| (1..=max).contains(count));
            count.with_context(|| format!("{key} is {value:?}; give a whole number from 1 to {max}"))
        };
        match key {
            "tp" => self.tp = count(MAX_RANKS)?,
            "pp" => self.pp = count(MAX_RANKS)?,
            "dcp" => self.dcp = count(MAX_RANKS)?,
            "interleave" => self.interleave = count(MAX_BLOCK)?,
            "block" => self.block = Some(count(MAX_BLOCK)?),
            "dtype" => self.dtype = dtype(value)?,
            "axes" => self.axes = axes(value)?,
            "conv" if value == "sd" => self.conv = ConvOrder::RowsOfChannels,
            "conv" if value == "ds" => self.conv = ConvOrder::ChannelsOfRows,
            "conv" => bail!("conv is {value:?}; give sd (rows of channels) or ds (channels of rows)"),
            _ => bail!("unknown setting {key:?}; use tp, pp, dcp, interleave, block, dtype, axes or conv"),
        }
        Ok(())
    }
}

/// Splits at commas and spaces. Words that follow `axes=` belong to it.
fn settings(text: &str) -> Result<Vec<(String, String)>> {
    let text = text.split('=').map(str::trim).join("=");
    let mut settings: Vec<(String, String)> = Vec::new();
    for word in text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty()) {
        match (word.split_once('='), settings.last_mut()) {
            (Some((key, value)), _) => settings.push((key.into(), value.into())),
            (None, Some((key, value))) if key == "axes" => *value = format!("{value} {word}"),
            _ => bail!("{word:?} is not a setting; write settings like tp=8,pp=2"),
        }
    }
    Ok(settings)
}

fn dtype(name: &str) -> Result<Dtype> {
    Ok(match name {
        "fp8" => Dtype::Fp8E4m3,
        "bfloat16" => Dtype::Bf16,
        "float16" => Dtype::Fp16,
        "float32" => Dtype::Fp32,
        name => name.parse()?,
    })
}

fn axes(order: &str) -> Result<Vec<Role>> {
    let words = order.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let axes: Vec<Role> = match order {
        "nhd" => TOKEN_MAJOR.into(),
        "hnd" => HEAD_MAJOR.into(),
        _ => words.map(str::parse).try_collect()?,
    };
    ensure!(
        axes.iter().all_unique() && [Role::Block, Role::Token, Role::Dim].iter().all(|role| axes.contains(role)),
        "axes is {order:?}; name each axis once, outermost first, like axes=kv.block.token.head.dim, or give nhd or \
         hnd; an order that repeats an axis needs layout files"
    );
    Ok(axes)
}
