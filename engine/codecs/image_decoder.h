// Decodes JPEG, PNG and WebP.
#pragma once
