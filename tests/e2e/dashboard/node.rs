//! Runs a `*.test.js` file of this directory in Chromium against a harness.

use crate::support::servers;
use crate::support::{Harness, get_token};
use std::fs::{self, File};
use std::path::Path;
use std::process::Output;

const TEST_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/dashboard");

/// Panics with the test runner's output if a test in `file_name` fails. `harness.js` reads the environment set here.
pub async fn run_browser_tests(harness: &Harness, file_name: &str) {
    let chromium_directory = tokio::task::spawn_blocking(|| {
        install_packages();
        servers::install_program("chromium")
    });
    let mut node = tokio::process::Command::new("node");
    node.args(["--test-reporter=spec", file_name]).current_dir(TEST_DIRECTORY).kill_on_drop(true);
    node.env("CHROMIUM", chromium_directory.await.unwrap().join("chromium"));
    node.env("SERVER", harness.get_server().get_url())
        .env("TOOLS", harness.tools.get_url())
        .env("TOKEN", get_token("USER"));
    assert_success(&node.output().await.expect("`node` is on the PATH"));
}

/// `npm ci` deletes `node_modules`, which parallel tests may be using. It therefore runs under a file lock, and only
/// if the installed packages do not match `package-lock.json`.
fn install_packages() {
    let directory = Path::new(TEST_DIRECTORY);
    let lock = File::open(directory.join("package.json")).unwrap();
    lock.lock().unwrap();
    let expected = fs::read(directory.join("package-lock.json")).unwrap();
    let marker_path = directory.join("node_modules/.installed-lock.json");
    if fs::read(&marker_path).is_ok_and(|installed| installed == expected) {
        return;
    }
    let mut npm = std::process::Command::new("npm");
    npm.args(["ci", "--ignore-scripts", "--no-audit", "--prefer-offline"]).current_dir(directory);
    assert_success(&npm.output().expect("`npm` is on the PATH"));
    fs::write(marker_path, expected).unwrap();
}

fn assert_success(output: &Output) {
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
}
