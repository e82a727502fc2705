//! The manual's examples are real configuration.

use super::ToolFixture;

#[test]
fn every_example_loads() {
    for page in [include_str!("../../../docs/tools.md"), include_str!("../../../docs/recipes.md")] {
        let blocks: Vec<_> = page.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
        assert!(blocks.len() >= 5);
        for block in blocks {
            // Each secret is read from one file, since a test cannot set the environment.
            let mut pieces = block.split("${");
            let mut text = pieces.next().unwrap().to_owned();
            for piece in pieces {
                text = text + "${file:secret}" + piece.split_once('}').unwrap().1;
            }
            ToolFixture::with_files(&text, &[("secret", "open-sesame")]);
        }
    }
}
