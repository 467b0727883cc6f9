// Shared behavior of the dialogs that save: confirmation before discarding changes, and resolution of conflicts.
import { sendJson } from "./api.js";
import { querySelector, setText } from "./dom.js";
import { capitalizeText } from "./format.js";
import { isJsonEqual } from "./utils.js";

/** Ask for confirmation before `dialog` or the page is closed while `hasUnsavedChanges()` is true. */
export function guardUnsavedChanges(dialog, hasUnsavedChanges) {
  const confirmClose = () => !hasUnsavedChanges() || confirm("Discard your changes?");
  querySelector(".cancel", dialog).onclick = () => {
    if (confirmClose()) dialog.close();
  };
  dialog.addEventListener("cancel", (event) => {
    if (!confirmClose()) event.preventDefault();
  });
  // Browsers do not allow two consecutive "cancel" events to be prevented, so the Escape key is handled directly.
  dialog.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault();
    if (confirmClose()) dialog.close();
  });
  addEventListener("beforeunload", (event) => {
    if (dialog.open && hasUnsavedChanges()) event.preventDefault();
  });
}

/** Return a version of `edit` that overrides a concurrent change. `conflict` is "gone" or "changed". */
function createForcedEdit(edit, conflict) {
  if (conflict === "gone") return { ...edit, was: null, seen: {} };
  const changedEntries = Object.entries(edit.values ?? {}).filter(
    ([key, value]) => !isJsonEqual(value, edit.seen?.[key]),
  );
  return { ...edit, values: Object.fromEntries(changedEntries), seen: {} };
}

/** Send `request` and return true. Return false if the user declines to remove dependents or override a conflict. */
async function saveEdits(request) {
  const { edits } = request;
  try {
    if (edits.length) await sendJson("PATCH", "settings", request);
    return true;
  } catch (error) {
    const { uses: dependents, clash: conflict, edit: editIndex } = error;
    if (dependents) {
      const dependentsText = dependents.map((description) => `• ${capitalizeText(description)}`).join("\n");
      return confirm(`This is in use:\n${dependentsText}\n\nGo on?`) && saveEdits({ ...request, with_uses: true });
    }
    if (conflict === "rotated") {
      const question = `${capitalizeText(error.message)}. Rotate your drawing with it, and save?`;
      return confirm(question) && saveEdits({ ...request, with_rotation: true });
    }
    const edit = edits[editIndex];
    // A removed camera cannot be created again from an edit, because the page does not have its source.
    if (!conflict || (conflict === "gone" && edit.kind === "camera")) throw error;
    const message = error.message.startsWith(edit.was) ? error.message : capitalizeText(error.message);
    if (!confirm(`${message}. Save yours all the same?`)) return false;
    return saveEdits({ ...request, edits: edits.with(editIndex, createForcedEdit(edit, conflict)) });
  }
}

/**
 * Send `request`, a body of PATCH /api/settings. Close `dialog` if that succeeds, and return whether it did.
 * `showFieldError(error)` returns whether it showed the error at a field. Other errors are shown in the footer.
 */
export async function saveAndCloseDialog(dialog, request, showFieldError) {
  const saveButton = querySelector(".save", dialog);
  const errorText = querySelector(".footer .error", dialog);
  if (saveButton.disabled) return false;
  saveButton.disabled = true;
  setText(errorText, "");
  let isSaved = false;
  try {
    isSaved = await saveEdits(request);
  } catch (error) {
    if (!showFieldError(error)) setText(errorText, `Not saved. ${capitalizeText(error.message)}`);
  }
  saveButton.disabled = false;
  if (isSaved) dialog.close();
  return isSaved;
}
