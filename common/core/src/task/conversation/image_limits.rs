//! Keeps the images of a conversation within the Messages API's dimensions.
//!
//! One image past them makes the API reject that request and every later one. Each decision depends only on the
//! earlier images, so a message never changes once it has been sent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use turno_types::tool::Image;

const MAX_SIDE_PIXELS: usize = 8000;
/// In a request with more than `MANY_IMAGES_COUNT` images, the lower limit applies to all of them.
const MANY_IMAGES_COUNT: usize = 20;
const MANY_IMAGES_MAX_SIDE_PIXELS: usize = 2000;

/// The text that the model gets in place of an image. Stored conversations are bound to its wording.
#[derive(Debug, thiserror::Error)]
pub enum ImageOmitted {
    #[error("[image omitted: a side of {side_pixels} px exceeds the limit of {MAX_SIDE_PIXELS} px]")]
    TooLarge { side_pixels: usize },
    #[error(
        "[image omitted: a conversation with an image over {MANY_IMAGES_MAX_SIDE_PIXELS} px can hold only \
         {MANY_IMAGES_COUNT} images]"
    )]
    TooMany,
}

/// Summarizes the images that a request holds so far.
#[derive(Default)]
pub struct ImageLimits {
    image_count: usize,
    longest_side_pixels: usize,
}

impl ImageLimits {
    /// Counts `image` if the request can hold it.
    pub fn admit_image(&mut self, image: &Image) -> Result<(), ImageOmitted> {
        let size = STANDARD.decode(&*image.data).ok().and_then(|bytes| imagesize::blob_size(&bytes).ok());
        let side_pixels = size.map_or(0, |size| size.width.max(size.height));
        if side_pixels > MAX_SIDE_PIXELS {
            return Err(ImageOmitted::TooLarge { side_pixels });
        }
        let longest_side_pixels = self.longest_side_pixels.max(side_pixels);
        if self.image_count >= MANY_IMAGES_COUNT && longest_side_pixels > MANY_IMAGES_MAX_SIDE_PIXELS {
            return Err(ImageOmitted::TooMany);
        }
        self.image_count += 1;
        self.longest_side_pixels = longest_side_pixels;
        Ok(())
    }
}
