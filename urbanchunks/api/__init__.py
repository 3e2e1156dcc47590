"""One module for each public function, and the steps that those functions share."""
