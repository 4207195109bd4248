//! Presets: what a model caches, before any engine shards it.

mod layers;
mod shape;
mod shard;

pub use shape::Shape;
pub use shard::shard;

use crate::text;
use anyhow::{Context, Result, ensure};
use itertools::chain;
use kvferry::Dtype;
use layers::Layers;
use serde::Deserialize;
use std::path::Path;

const VERSION: u64 = 1;

macro_rules! presets {
    ($($name:literal,)+) => { [$(($name, include_str!(concat!("presets/", $name, ".toml")))),+] };
}

const PRESETS: [(&str, &str); 10] = presets![
    "deepseek-v3",
    "deepseek-v3.2",
    "gpt-oss-120b",
    "kimi-k2.5",
    "kimi-k3",
    "llama-3.1-8b",
    "llama-3.1-70b",
    "minimax-m3",
    "nemotron-3-nano-30b-a3b",
    "qwen3-235b-a22b",
];

/// The names of the built-in presets.
pub fn preset_names() -> String {
    PRESETS.map(|(name, _)| name).join(", ")
}

/// A preset file. `docs/command.md` describes each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    #[serde(rename = "version")]
    _version: u64,
    pub name: String,
    layers: Count,
    query_heads: Count,
    block: Count,
    #[serde(default)]
    gqa: Vec<Gqa>,
    #[serde(default)]
    latent: Vec<Latent>,
    #[serde(default)]
    opaque: Vec<Opaque>,
    #[serde(default)]
    state: Vec<Recurrent>,
}

/// Keys and values, sharded by head.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Gqa {
    name: String,
    layers: Layers,
    heads: Count,
    dim: Count,
    window: Option<Count>,
}

/// One vector a token, the same on every tensor-parallel rank: MLA, or a key-only index.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Latent {
    name: String,
    layers: Layers,
    dim: Count,
    dtype: Option<Dtype>,
    fp8: Option<Fp8Row>,
}

/// The row that replaces a latent's in an fp8 cache.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fp8Row {
    dim: Count,
    format: String,
}

/// Pages that cannot be cut by token, the same on every tensor-parallel rank.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Opaque {
    name: String,
    layers: Layers,
    token_bytes: Count,
    format: String,
}

/// A bf16 convolution state, then an fp32 recurrent state.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Recurrent {
    name: String,
    layers: Layers,
    conv_rows: Count,
    conv: Vec<Projection>,
    ssm: Ssm,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Projection {
    name: String,
    heads: Count,
    dim: Count,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Ssm {
    heads: Count,
    dim: Count,
}

/// A size that is not zero, and small enough that a product of three cannot overflow.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
struct Count(u64);

impl TryFrom<i64> for Count {
    type Error = anyhow::Error;

    fn try_from(count: i64) -> Result<Self> {
        const MAX: i64 = 1 << 18;
        ensure!((1..=MAX).contains(&count), "{count} is out of range; give 1 to {MAX}");
        Ok(Self(count as u64))
    }
}

impl Model {
    /// Finds a built-in preset by name, or else reads a file.
    pub fn load(name: &str) -> Result<Self> {
        if let Some((_, preset)) = PRESETS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())) {
            return Self::parse(preset);
        }
        let path = Path::new(name);
        ensure!(path.exists(), "unknown model {name:?}; give a preset file, or one of: {}", preset_names());
        Self::parse(&text::read(path)?).with_context(|| format!("cannot read the preset {name}"))
    }

    fn parse(preset: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        // A newer file has keys that we do not know, and its version is the better explanation.
        let Versioned { version } = toml::from_str(preset)?;
        ensure!(version == VERSION, "it has version {version} and this kvferry reads version {VERSION}");
        let model: Self = toml::from_str(preset)?;
        model.check()?;
        Ok(model)
    }

    fn check(&self) -> Result<()> {
        ensure!(!self.name.trim().is_empty(), "its name is empty; name the model");
        let caches: Vec<_> = chain!(
            self.gqa.iter().map(|cache| (&cache.name, &cache.layers)),
            self.latent.iter().map(|cache| (&cache.name, &cache.layers)),
            self.opaque.iter().map(|cache| (&cache.name, &cache.layers)),
            self.state.iter().map(|cache| (&cache.name, &cache.layers)),
        )
        .collect();
        ensure!(!caches.is_empty(), "it has no cache; add a [[gqa]], [[latent]], [[opaque]] or [[state]] table");
        let Count(count) = self.layers;
        for (name, layers) in caches {
            let last = layers.last();
            ensure!(last < count, "cache {name:?} names layer {last}, but the {count} layers are 0 to {}", count - 1);
        }
        Ok(())
    }
}
