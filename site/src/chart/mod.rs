//! Drawing code. It only draws.

pub mod axis;
pub mod canvas;
pub mod legend;
pub mod lines;
pub mod palette;
pub mod picture;
pub mod timeline;
