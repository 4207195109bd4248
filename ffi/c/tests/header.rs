//! The header is committed, so that a change of the ABI shows in review.

use std::path::Path;

#[test]
fn the_committed_header_is_the_generated_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate().unwrap();
    let header = root.join("kvferry.h");
    if std::env::var_os("KVFERRY_UPDATE_HEADER").is_some() {
        bindings.write_to_file(&header);
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    assert!(
        generated == std::fs::read(header).unwrap(),
        "kvferry.h is stale; run KVFERRY_UPDATE_HEADER=1 cargo test -p kvferry-c"
    );
}
