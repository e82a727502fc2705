//! Checks the arguments of an MCP call, and converts its result.

use crate::tools::output::RawOutput;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use indexmap::IndexMap;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use serde_json::value::RawValue;
use turno_types::tool::Image;

/// The maximum total size of the images in one result, in base64. It is also the API's limit for one image.
const MAX_IMAGE_BYTES: usize = 5_000_000;
const MAX_IMAGES: usize = 20;

/// Finds a number in `json` that would lose digits, since the MCP client stores numbers in 64 bits.
pub fn find_inexact_number(json: &RawValue) -> Option<&str> {
    let text = json.get();
    match text.as_bytes() {
        [b'[', ..] => serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter().find_map(find_inexact_number),
        [b'{', ..] => {
            serde_json::from_str::<IndexMap<String, _>>(text).ok()?.into_values().find_map(find_inexact_number)
        }
        [b'-' | b'0'..=b'9', ..] => {
            let digits = |number: &str| {
                let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
                mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
            };
            let parsed: serde_json::Number = serde_json::from_str(text).ok()?;
            (digits(&parsed.to_string()) != digits(text)).then_some(text)
        }
        _ => None,
    }
}

/// Servers repeat structured content as text. A `result` rule wants the former, and the model the latter.
pub fn convert_result(result: CallToolResult, has_result_rule: bool) -> RawOutput {
    let mut lines = Vec::new();
    let mut images = Vec::<Image>::new();
    let mut has_text = false;
    for block in result.content {
        has_text |= matches!(block, ContentBlock::Text(_));
        lines.push(match block {
            ContentBlock::Text(block) => block.text,
            ContentBlock::Image(block) => {
                let size = images.iter().map(|image| image.data.len()).sum::<usize>() + block.data.len();
                match detect_image(block.data).filter(|_| size <= MAX_IMAGE_BYTES && images.len() < MAX_IMAGES) {
                    Some(image) => {
                        images.push(image);
                        format!("[image {}]", images.len())
                    }
                    None => "[an image that is too large, or not PNG, JPEG, GIF or WebP, is left out]".into(),
                }
            }
            ContentBlock::ResourceLink(link) => format!("[{}: {}]", link.name, link.uri),
            ContentBlock::Resource(block) => match block.resource {
                ResourceContents::TextResourceContents { text, .. } => text,
                ResourceContents::BlobResourceContents { mime_type, blob, .. } => {
                    let media_type = mime_type.as_deref().unwrap_or("application/octet-stream");
                    let byte_count = blob.trim_end_matches('=').len() * 3 / 4;
                    format!("[binary resource omitted: {media_type}, {byte_count} bytes]")
                }
                _ => "[a resource of an unknown kind is omitted]".into(),
            },
            _ => "[content that is neither text nor an image is left out]".into(),
        });
    }
    match result.structured_content {
        Some(value) if has_result_rule => lines = vec![value.to_string()],
        Some(value) if !has_text => lines.insert(0, value.to_string()),
        _ => {}
    }
    RawOutput { images, ..lines.join("\n").into() }
}

/// Detects the media type from the bytes, since the API rejects a whole request if an image is mislabelled.
fn detect_image(data: String) -> Option<Image> {
    let media_type = match STANDARD.decode(&data).ok()?[..] {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        _ => return None,
    };
    Some(Image { media_type: media_type.into(), data: data.into() })
}
