//! What users stored with a release opens, whole, in this one.

mod rust;

use kvferry::{Agent, Buffer, Config, Dtype, Layout, Paged, Role, Tensor};
use serde_json::{Value, json};
use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

fn kvferry(line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_kvferry")).args(line.split(' ')).current_dir(sample("")).output().unwrap()
}

fn json_of(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

#[test]
fn layouts_keep_every_field_and_still_move() {
    for file in ["prefill", "decode"].into_iter().flat_map(|side| sample("layout-1").join(side).read_dir().unwrap()) {
        let file = file.unwrap().path();
        let layout = Layout::from_json(&fs::read_to_string(&file).unwrap()).unwrap();
        assert_eq!(serde_json::from_str::<Value>(&layout.to_json()).unwrap(), json_of(&file), "{file:?}");
    }
    let output = kvferry("check --prefill layout-1/prefill --decode layout-1/decode");
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn settings_keep_every_value() {
    let read = format!("{:?}", Config::from_json(&fs::read_to_string(sample("settings-1.json")).unwrap()).unwrap());
    let values = r#"listen: "0.0.0.0:7000"; advertise: Some("prefill.example"); transport: Roce; mode: Write;
        path: Packed; secret: Some(<hidden>); secret_file: Some("secrets-1.txt"); insecure: true;
        deployment: Some("blue"); threads: 7; streams: 5; staging_bytes: 67108864; multiprocessors: 12;
        peer_timeout: 2.5s; adapters: ["mlx5_4", "mlx5_8:1"]; provider: Tcp; gid_index: Some(3);
        traffic_class: Some(104)"#;
    for value in values.split(';').map(str::trim) {
        assert!(read.contains(value), "{value} is not in {read}");
    }
}

#[test]
fn a_preset_gives_the_layout_that_it_gave() {
    let out = tempfile::tempdir().unwrap();
    let output =
        kvferry(&format!("layouts --model preset-1.toml --shape tp=2,dtype=fp8 --out {}", out.path().display()));
    assert!(output.status.success(), "{output:?}");
    assert_eq!(json_of(&out.path().join("rank-1.json")), json_of(&sample("preset-1.rank-1.json")));
}

#[test]
fn a_recording_of_a_host_gives_its_facts() {
    let report: Value = serde_json::from_slice(&kvferry("doctor --json --sysfs recording-1").stdout).unwrap();
    let software = json_of(&sample("recording-1/kvferry-software.json"));
    assert_eq!(report["libraries"], software["libraries"]);
    assert_eq!(report["memlock"], json!({"bytes": 8_388_608}));
}

#[test]
fn a_released_caller_proves_a_secret_of_a_released_file() {
    let (mut layout, mut config, pool) = (Layout::new(), Config::default(), kvferry::alloc(1).unwrap());
    layout.paged_group("g", Paged::new(1)).unwrap();
    layout.tensor(Tensor::dense("t", "g", Dtype::Uint8, &[(Role::Block, 1)])).unwrap();
    config.secret_file = Some(sample("secrets-1.txt"));
    // SAFETY: a buffer keeps memory from `alloc` alive.
    let agent = Agent::new(layout, vec![unsafe { Buffer::host(pool.as_ptr(), pool.len()) }], config).unwrap();

    let (mut socket, mut reply) = (std::net::TcpStream::connect(agent.address()).unwrap(), [0; 9]);
    socket.write_all(&fs::read(sample("handshake-1.bin")).unwrap()).unwrap();
    socket.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"kvferry\x01\x00", "it should answer in version 1, and accept the caller's first secret");
}
