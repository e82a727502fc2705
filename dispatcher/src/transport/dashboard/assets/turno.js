// Entry point. The server renders every page; each of these modules adds one behaviour to it.

import "./activation.js";
import "./bulk.js";
import "./decision.js";
import "./dialogs.js";
import "./edit.js";
import "./filters.js";
import "./fragment.js";
import "./history.js";
import "./keyboard.js";
import "./polling.js";
import "./session.js";
import "./stream.js";
import "./timestamps.js";
import "./upload.js";
